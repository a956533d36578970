"""What PPO and GRPO share: sampling answers, scoring them, the reference, and the clipped policy loss."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from math import isclose
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.data.example import Example, Span
from snugtune.data.pack import Pack
from snugtune.model.network import Network
from snugtune.objectives.feedback import Feedback, Monitor
from snugtune.objectives.objective import Objective, Passes, Term, given
from snugtune.rollout.completions import Completion, answer_text
from snugtune.rollout.sampler import Answer, Sampling, sample
from snugtune.rollout.scoring import Rewards, Scored
from snugtune.spec.plan import Plan

CLIP = 0.2
WATCHED = 4  # with beta 0, KL is only reported, from one answer to one prompt in this many
SHOWN = 4  # held-out answers saved at each evaluation
SURVEYED = 1000  # rows that are read at the start to find the columns


def policy_loss(logprobs: Tensor, old: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """The clipped surrogate (Schulman et al., 2017) and whether the clip took effect. All are (tokens,)."""
    ratio = (logprobs - old).exp()
    plain, clipped = ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def kl_divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) that is unbiased and never negative. All are (sampled tokens,)."""
    gap = reference - logprobs
    return gap.expm1() - gap


class Policy(Objective):
    """An objective that samples its own answers, and learns from their rewards.

    A prepared example is a prompt with its answers as branches. Each of its `given` arrays is (answer tokens,).
    """

    model_dropout = False

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.steps, self.beta = self.job.ppo_epochs or 1, self.job.beta or 0.0
        self.copies = self.job.group_size if self.task.grouped else 1
        self._monitor = Monitor(self.task.grouped)
        self._counted: dict[str, int] = {}  # the values behind each of the latest figures, where not one an answer
        self._answers = 0  # in the latest rollout
        if network.tokenizer is not None:  # not when planning
            _ = self.rewards  # a reward run takes its memory before the worst pass is tried

    def with_advantages(self, groups: list[Example], rewards: NDArray[np.float64], passes: Passes) -> list[Example]:
        """The examples with all that `terms` needs. `rewards` is (prompts, answers), with NaN for no score."""
        raise NotImplementedError

    # Rewards

    @cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.job, self.network.blueprint.dtype, self.network.device, self.network.plan)

    def place(self, plan: Plan) -> None:
        if "rewards" in vars(self):
            self.rewards.place(plan)

    def begin(self, batches: Iterable[Sequence[Example]], passes: Passes) -> None:
        if self.rewards.takes_columns():
            self.rewards.note_columns(islice(chain.from_iterable(batches), SURVEYED))

    def remembers_start(self, streaming: bool) -> bool:
        return bool(self.beta and self.network.start.replaced_weights())

    def _roll_out(
        self, rows: Sequence[Example], copies: int, passes: Passes, update: int
    ) -> tuple[list[Answer], list[str], Feedback]:
        """Each process answers its share of the rows and scores those answers, and all get everyone's."""
        job, network, rewards = self.job, self.network, passes.retrying(lambda: self.rewards)  # which may load models
        own = passes.share(rows)
        parses = getattr(network.tokenizer, "response_template", None) and job.chat_template != "plain"
        found: dict[int, tuple[Answer, Completion]] = {}

        def ended(index: int, answer: Answer) -> None:
            ids = answer.tokens.tolist()
            text, row = answer_text(network.tokenizer, ids, network.end_tokens), rows[own[index // copies]]
            found[index] = answer, Completion(row, text, ids, network.tokenizer if parses else None)
            rewards.offer(index, found[index][1])

        def write() -> None:
            sampling = Sampling(
                job.max_new_tokens or 1, network.end_tokens, job.temperature, job.top_p, job.top_k, job.seed
            )
            prompts = [rows[row].trunk.tokens for row in own]
            planned = -(-(job.batch_size or 1) // network.device.group.size), self.copies
            options: dict[str, Any] = {"copies": copies, "key": (update,), "places": own, "planned": planned}
            options["images"] = [rows[row].trunk.images for row in own]
            sample(network, prompts, sampling, passes, on_answer=ended, **options)
            network.device.release()  # This frees the KV cache and its CUDA graph.

        def scored() -> tuple[list[tuple[int, Answer, str]], Scored]:
            ordered = [found[index] for index in range(len(own) * copies)]
            answers = [(own[index // copies], answer, each.text) for index, (answer, each) in enumerate(ordered)]
            return answers, rewards.score([each for _, each in ordered], passes.retrying)

        rewards.open(rows, self.position)
        try:
            write() if network.sharding else network.device.group.together(write)
            everyone = network.device.group.together(scored)
        finally:
            rewards.close()
        places, answers, texts = zip(*(answer for share, _ in everyone for answer in share), strict=True)
        order = np.argsort(places, kind="stable")
        feedback = Feedback.of(rewards, [share for _, share in everyone], order, copies)
        return [answers[index] for index in order], [texts[index] for index in order], feedback

    # The update

    def prepare(self, rows: Sequence[Example], passes: Passes, update: int | None) -> Sequence[Example]:
        # Every evaluation draws the same random numbers, so that two differ by the weights alone.
        copies = 1 if update is None else self.copies
        answers, responses, feedback = self._roll_out(rows, copies, passes, update or 0)
        self._monitor.once(feedback.notes, passes.tell)
        measured, tokens = feedback.measured(), sum(len(answer.tokens) for answer in answers)
        self._counted = {name: len(values) for name, values in measured.items() if name != "unscored_fraction"}
        self._answers = len(answers)
        self.figures = {
            **{name: float(values.mean()) for name, values in measured.items()},
            "entropy": sum(answer.entropy for answer in answers) / tokens,
            "answer_length": tokens / len(answers),
            "cut_fraction": sum(not answer.ended for answer in answers) / len(answers),
        }
        for index in _shown(feedback.rewards.ravel(), update):
            row = rows[index // copies]
            shown: dict[str, Any] = {"row": row.row, "query": row.query, "response": responses[index]}
            self.samples.append(shown | feedback.of_answer(index) | {"held_out": update is None})
        groups = [_answered(row, answers[n * copies : (n + 1) * copies]) for n, row in enumerate(rows)]
        if update is None:
            return groups
        if compared := feedback.groups(self.task.grouped):
            self.figures["reward_std"] = float(np.mean([group.std() for group in compared]))
        self._monitor.watch(feedback, rows, self.position.updates, passes.tell)
        if self.beta:
            groups = self._with_reference(groups, passes)
        elif not self.network.start.replaced_weights():
            self._with_reference([_branches(group, 0, 1) for group in groups[::WATCHED]], passes)
        return self.with_advantages(groups, feedback.rewards, passes)

    def _with_reference(self, groups: list[Example], passes: Passes) -> list[Example]:
        """The groups, given the reference's log-probabilities. It also notes the KL among the figures."""
        with self.network.reference():
            groups = self.measured(groups, passes, lambda pack: {"reference": self.logprobs(pack)})
        sampled, reference = (np.concatenate([g.given[name] for g in groups]) for name in ("sampled", "reference"))
        self.figures["kl"] = (
            kl_divergence(torch.from_numpy(sampled).double(), torch.from_numpy(reference)).mean().item()
        )
        return groups

    def logprobs(self, pack: Pack, hidden: Tensor | None = None) -> Tensor:
        """(answer tokens,), at the temperature that they were sampled at."""
        return self.network.logprobs(pack, hidden, temperature=self.job.temperature)[0]

    def old(self, pack: Pack, logprobs: Tensor) -> Tensor:
        """The log-probabilities under the weights that sampled. If a rollout serves one step, they are `logprobs`."""
        return given(pack, "old", self.network) if "old" in pack.examples[0].given else logprobs.detach()

    @torch.no_grad()
    def measured(
        self, groups: list[Example], passes: Passes, measure: Callable[[Pack], dict[str, Tensor]]
    ) -> list[Example]:
        """The groups, given what `measure` finds for each of their answers' tokens."""

        own = passes.share(groups)

        def attempt() -> dict[int, dict[str, Any]]:  # Unlike in `passes.map`, a smaller Plan cuts the groups afresh.
            trees = [(number, tree) for number in own for tree in self._trees(groups[number])]
            found: list[dict[str, NDArray[np.float32]]] = [{} for _ in trees]
            for indices, measures in passes.over([tree for _, tree in trees], measure):
                for name, values in measures.items() if indices else ():
                    parts = values.cpu().split([trees[index][1].trained_tokens for index in indices])
                    for index, part in zip(indices, parts, strict=True):
                        found[index][name] = part.numpy()
            by_group: dict[int, list[dict[str, Any]]] = {number: [] for number in own}
            for (number, _), values_of_tree in zip(trees, found, strict=True):
                by_group[number].append(values_of_tree)
            return {
                number: {name: np.concatenate([tree[name] for tree in parts]) for name in parts[0]}
                for number, parts in by_group.items()
            }

        everyone = ChainMap(*passes.jointly(attempt))
        return [with_given(group, **everyone[number]) for number, group in enumerate(groups)]

    def pieces(self, examples: Sequence[Example]) -> Sequence[Example]:
        return [tree for group in examples for tree in self._trees(group)]

    def _trees(self, group: Example) -> Iterator[Example]:
        """As many answers to each copy of the prompt as a pass holds."""
        start, size = 0, len(group.trunk)
        for index, branch in enumerate(group.branches):
            if index > start and (size + len(branch) > self.network.plan.tokens or not self.network.shares_prompts):
                yield _branches(group, start, index)
                start, size = index, len(group.trunk)
            size += len(branch)
        yield _branches(group, start, len(group.branches))

    def counts(self, examples: Sequence[Example]) -> Counter[str]:
        return super().counts(examples) + Counter(self._counted)

    def evaluation_terms(self, pack: Pack) -> dict[str, Term]:
        """The surrogate losses say nothing of how good answers are, so held out, the loss is minus the reward.

        `prepare` has measured the whole batch, and each pack adds its share. A reward counts only where it applied.
        """
        terms = {}
        for name, mean in ({"reward": 0.0} | self.figures).items():
            values = self._counted.get(name, self._answers) * len(pack.examples) / self._answers
            per = name if name in self._counted or name == "reward" else "rows"
            terms[name] = Term(torch.tensor(mean * values, dtype=torch.float64), per, -1.0 * (name == "reward"))
        return terms

    def summarise(self, means: dict[str, Any]) -> dict[str, Any]:
        """Nothing, if no answer had a reward."""
        if isclose(means.get("unscored_fraction", 0.0), 1.0):
            self.samples.clear()
            return {}
        return means

    def stand_in(self, shape: Sequence[int]) -> Example:
        example = super().stand_in(shape)
        levels = {
            "advantages": 1.0,
            "reference": -30.0,
            "values": 0.0,
            "returns": 0.0,
        }  # No token's gradient dominates.
        return with_given(example, **{name: np.full(example.trained_tokens, level) for name, level in levels.items()})


def with_given(example: Example, **values: NDArray[Any]) -> Example:
    return replace(example, given={**example.given, **{name: v.astype(np.float32) for name, v in values.items()}})


def _answered(row: Example, answers: Sequence[Answer]) -> Example:
    branches = tuple(Span(answer.tokens, np.ones(len(answer.tokens), bool)) for answer in answers)
    return replace(row, branches=branches, given={"sampled": np.concatenate([answer.logprobs for answer in answers])})


def _branches(group: Example, start: int, stop: int) -> Example:
    first, last = (sum(map(len, group.branches[:count])) for count in (start, stop))
    own = {name: values[first:last] for name, values in group.given.items()}
    return replace(group, branches=group.branches[start:stop], given=own)


def _shown(scores: NDArray[np.float64], update: int | None) -> list[int]:
    """Which answers to save: an update's best and worst, from the 100th on for every tenth, and so on."""
    if update is None:
        return list(range(min(SHOWN, len(scores))))
    due = update % 10 ** max(0, len(str(update)) - 2) == 0
    scores = np.zeros(1) if np.isnan(scores).all() else scores  # With none scored, the first is saved.
    return list(dict.fromkeys([int(np.nanargmax(scores)), int(np.nanargmin(scores))])) if due else []
