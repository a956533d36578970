"""What the model makes of a few rows before its first update and after its last."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from snugtune.api import answers
from snugtune.api.judging import aside, question_of
from snugtune.data import cuts
from snugtune.data.dataset import Data
from snugtune.data.encode import flat, whole_chats
from snugtune.data.example import Example, Span
from snugtune.data.images.marks import with_tags
from snugtune.data.labels import label_in_words
from snugtune.data.rows import Row
from snugtune.engine.runner import Runner
from snugtune.families.records import context_of
from snugtune.model.network import Network
from snugtune.planner.generation import Generation
from snugtune.planner.workload import Workload
from snugtune.report.plan import PlanReport
from snugtune.rollout.sampler import Sampling
from snugtune.spec.errors import first_line
from snugtune.spec.sizes import MiB

ROWS, AMONG = 4, 16  # the shortest of the first rows
NEW_TOKENS, STREAMED_TOKENS, DISK_TOKENS = 48, 16, 8  # Every token fetches the weights that are not on the device.
OPENING = 24  # tokens of a plain text that the model goes on from
_SPARE = 16 * MiB  # a cache this small is within any Plan's allowance for the allocator


class Comparison:
    """A few short rows, held out if any are, and the model's answers to them as it now stands."""

    def __init__(self, data: Data, network: Network, report: PlanReport) -> None:
        self.data, self.network, self.report = data, network, report
        split = data.held_out or data.whole
        rows = [] if data.job.eval_fraction == 0 else islice(zip(split, split.each_row(), strict=True), AMONG)
        chosen = sorted(sorted(rows, key=lambda pair: len(pair[0]))[:ROWS], key=lambda pair: pair[0].row)
        self.examples = [
            replace(example, query=with_tags(_conversation(row) or example.query)) for example, row in chosen
        ]

    def rows(self) -> list[dict[str, Any]]:
        """Each row's `prompt`, any `images`, and what is `expected` of it where the data says."""
        shown = ([each.image.thumbnail() for each in example.trunk.images] for example in self.examples)
        return [
            {**self._described(example), **({"images": images} if images else {})}
            for example, images in zip(self.examples, shown, strict=True)
        ]

    def outputs(self, say: Callable[[str], None]) -> list[str]:
        """Of the weights as they stand. There are fewer than rows where memory is short."""
        if not self.examples:
            return []
        with aside(self.network, say) as runner:
            try:
                return self._scored(runner) if self.network.blueprint.classifier else self._generated(runner)
            except Exception as error:  # a model may train well and yet not generate, and a run is worth more than this
                say(f"There are no answers to compare before and after: {first_line(error)}")
                return []

    def _scored(self, runner: Runner) -> list[str]:
        logits = answers.scores(runner, self.examples)
        if self.data.tally.spread:
            return [f"{each.item() * self.network.blueprint.unit:.6g}" for each in logits]
        if not self.data.labels:
            return ["chosen {:+.2f}, rejected {:+.2f}".format(*pair[:, 0].tolist()) for pair in logits]
        return [self._classified(answers.chances(each[0], self.data.job.multi_label)) for each in logits]

    def _classified(self, chances: list[float]) -> str:
        said = answers.labels_among(chances) if self.data.job.multi_label else [chances.index(max(chances))]
        return "; ".join(f"{self.data.labels[index]} ({chances[index]:.0%})" for index in said) or "(none)"

    def _generated(self, runner: Runner) -> list[str]:
        network, report = self.network, self.report
        prompts = [self._parts(example)[0] for example in self.examples]
        longest = max(map(len, prompts))
        new = DISK_TOKENS if network.plan.on_disk else STREAMED_TOKENS if network.plan.streamed else NEW_TOKENS
        new = min(new, self.data.job.max_new_tokens or new)
        new = min(new, context_of(network.config) - longest)
        room = max(report.peak_bytes - report.phases["evaluate"], _SPARE)
        if new < 1:
            return []
        workload = Workload(((longest,),) * len(prompts), longest, len(prompts), updates=1, new_tokens=new)
        prompts = prompts[: room // Generation(report.planning.search.estimator.profiler, workload).slot]
        if not prompts:
            return []
        found = answers.generate(runner, self.data.format, prompts, Sampling(new, network.end_tokens, 0.0))
        return [answer["text"] + " ..." * (not answer["ended"]) for answer in found]

    def _parts(self, example: Example) -> tuple[Span, Span | None]:
        """A prompt, and the answer that the data has for it."""
        if not example.trained_tokens:
            return example.trunk, None
        prompt, answer, _ = question_of(example, self.data.job)
        whole = cuts.joined(prompt, answer)
        start = max(1, min(OPENING, len(whole) // 2))
        return (prompt, answer) if len(prompt) > 1 else (cuts.part(whole, 0, start), cuts.part(whole, start))

    def _described(self, example: Example) -> dict[str, str]:
        def text(spans: Sequence[Span]) -> str:
            return self.network.tokenizer.decode(cuts.joined(*spans).tokens.tolist(), skip_special_tokens=True).strip()

        if self.network.blueprint.classifier:
            pair = dict(zip(("chosen", "rejected"), example.branches, strict=False))
            expected = "\n".join(f"{name}: {text([span])}" for name, span in pair.items())
            return {
                "prompt": example.query or text([example.trunk]),
                "expected": expected or label_in_words(example.label, self.data.labels),
            }
        prompt, answer = self._parts(example)
        expected = "undesirable: " * (example.label == 0) + text([answer]) if answer else ""
        return {"prompt": example.query or text([prompt]), "expected": expected}


def _conversation(row: Row) -> str:
    """The turns before a chat's last answer, where there is more to them than one question."""
    chat = whole_chats(row)[0] if row.chats() else []
    while chat and chat[-1]["role"] == "assistant":
        chat = chat[:-1]
    turns = [message for message in chat if message["role"] != "system"]
    return flat(turns) if len(turns) > 1 else ""
