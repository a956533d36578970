"""What PPO and GRPO share: sampling answers, scoring them, the reference, and the clipped policy loss."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.data.example import Example, Span
from snugtune.data.pack import Pack
from snugtune.model.network import Network
from snugtune.objectives.objective import Objective, Passes, Term, given
from snugtune.rollout.judge import Judge, RewardRun
from snugtune.rollout.rewards import Grader, function_of
from snugtune.rollout.sampler import Answer, Sampling, sample
from snugtune.spec.plan import Plan

CLIP = 0.2
WATCHED = 4  # with beta 0, KL is only reported, from one answer to one prompt in this many
SHOWN = 4  # held-out answers saved at each evaluation


def policy_loss(logprobs: Tensor, old: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """The clipped surrogate (Schulman et al., 2017) for each token, and whether the clip took effect there."""
    ratio = (logprobs - old).exp()
    plain, clipped = ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    """For each sampled token, an estimate of KL(policy, reference) that is unbiased and never negative."""
    gap = reference - logprobs
    return gap.expm1() - gap


class Policy(Objective):
    """A prepared example is a prompt with its answers as branches. All that is `given` has a value a token."""

    model_dropout = False
    grouped: ClassVar[bool]

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.steps, self.beta = self.job.ppo_epochs or 1, self.job.beta or 0.0
        self.copies = self.job.group_size if self.grouped else 1
        self._constant: float | None = None  # the one reward there has been
        self._alike, self._warn_at = 0, 2.0  # answers that got it, and the count at which to say so
        self._judge: Judge | None = None
        if network.tokenizer is not None:  # not when planning
            _ = self.reward  # a reward run takes its memory before the worst pass is tried

    def advantaged(self, groups: list[Example], rewards: NDArray[np.float64], passes: Passes) -> list[Example]:
        """The examples with all that `terms` needs. `rewards` is (prompts, answers)."""
        raise NotImplementedError

    # Rewards

    @cached_property
    def reward(self) -> Grader | Judge:
        if function := function_of(self.job.reward):
            return Grader(function)
        run = RewardRun.open(self.job.reward, self.network.blueprint.dtype)
        self._judge = Judge(run.checked(), self.network.device, self.network.plan)
        return self._judge

    def place(self, plan: Plan) -> None:
        if self._judge:
            self._judge.place(plan)

    def remembers_start(self, streaming: bool) -> bool:
        return bool(self.beta and self.network.replaced_weights())

    def _roll_out(
        self, rows: Sequence[Example], copies: int, passes: Passes, update: int
    ) -> tuple[list[Answer], list[str], list[float]]:
        """Each process scores the answers to its share of the rows, and all get everyone's."""
        job, network, reward = self.job, self.network, passes.retrying(lambda: self.reward)  # which may load a model
        own = passes.share(rows)
        sampled = list(range(len(rows))) if network.sharding else own  # a sharded model needs all to run it alike
        asked = [rows[row] for row in own for _ in range(copies)]
        responses, firsts = [""] * len(asked), {row: place * copies for place, row in enumerate(own)}
        answers: dict[int, Answer] = {}

        def ended(index: int, answer: Answer) -> None:
            if (first := firsts.get(sampled[index // copies])) is not None:
                index, tokens = first + index % copies, answer.tokens[: len(answer.tokens) - answer.ended].tolist()
                answers[index], responses[index] = answer, network.tokenizer.decode(tokens, skip_special_tokens=True)
                if isinstance(reward, Grader):
                    reward.offer(index, asked[index], responses[index])

        def write() -> None:
            sampling = Sampling(
                job.max_new_tokens or 1, network.end_tokens, job.temperature, job.top_p, job.top_k, job.seed
            )
            prompts = [rows[row].trunk.tokens for row in sampled]
            sample(network, prompts, sampling, passes, copies=copies, key=(update,), places=sampled, on_answer=ended)
            network.device.release()  # the cache and its graph

        def scored() -> dict[tuple[int, int], tuple[Answer, str, float]]:
            scores = passes.retrying(lambda: reward.scores(asked, responses)) if asked else []
            return {(own[i // copies], i % copies): (answers[i], responses[i], score) for i, score in enumerate(scores)}

        try:
            write() if network.sharding else network.device.group.together(write)
            everyone = ChainMap(*network.device.group.together(scored))
        finally:
            if isinstance(reward, Grader):
                reward.close()
        found = [everyone[key] for key in sorted(everyone)]
        return [each[0] for each in found], [each[1] for each in found], [each[2] for each in found]

    def _watch(self, rewards: NDArray[np.float64], passes: Passes) -> None:
        """Say so, ever more rarely, for as long as the reward has given nothing to learn from."""
        self._constant = rewards.flat[0] if self._constant is None else self._constant
        if np.ptp(rewards, axis=1).any() if self.grouped else (rewards != self._constant).any():
            self._warn_at = np.inf
        self._alike += rewards.size
        if self._alike >= self._warn_at:
            self._warn_at = 10 * self._alike
            how = "between answers to the same prompt" if np.ptp(rewards) else f"from {rewards.flat[0]:g}"
            passes.tell(
                f"The reward has never varied {how} in {self._alike:,} answers, so nothing can be learned from it "
                "yet. See samples.jsonl: easier prompts, partial credit or more max_new_tokens may help."
            )

    # The update

    def prepare(self, rows: Sequence[Example], passes: Passes, update: int | None) -> Sequence[Example]:
        # Every evaluation draws the same random numbers, so that two differ by the weights alone.
        copies = 1 if update is None else self.copies
        answers, responses, scores = self._roll_out(rows, copies, passes, update or 0)
        rewards, tokens = np.reshape(scores, (len(rows), copies)), sum(len(answer.tokens) for answer in answers)
        self.figures = {
            "reward": float(rewards.mean()),
            "entropy": sum(answer.entropy for answer in answers) / tokens,
            "answer_length": tokens / len(answers),
            "cut_fraction": sum(not answer.ended for answer in answers) / len(answers),
        }
        for index in _shown(scores, update):
            row = rows[index // copies]
            shown: dict[str, Any] = {"row": row.row, "query": row.query, "response": responses[index]}
            self.samples.append(shown | {"reward": scores[index], "held_out": update is None})
        groups = [_answered(row, answers[n * copies : (n + 1) * copies]) for n, row in enumerate(rows)]
        if update is None:
            return groups
        self.figures["reward_std"] = float(rewards.std(1).mean() if self.grouped else rewards.std())
        self._watch(rewards, passes)
        if self.beta:
            groups = self._referenced(groups, passes)
        elif not self.network.replaced_weights():
            self._referenced([_branches(group, 0, 1) for group in groups[::WATCHED]], passes)
        return self.advantaged(groups, rewards, passes)

    def _referenced(self, groups: list[Example], passes: Passes) -> list[Example]:
        with self.network.reference():
            groups = self.measured(groups, passes, lambda pack: {"reference": self.logprobs(pack)})
        sampled, reference = (np.concatenate([g.given[name] for g in groups]) for name in ("sampled", "reference"))
        self.figures["kl"] = divergence(torch.from_numpy(sampled).double(), torch.from_numpy(reference)).mean().item()
        return groups

    def logprobs(self, pack: Pack, hidden: Tensor | None = None) -> Tensor:
        return self.network.logprobs(pack, hidden, temperature=self.job.temperature)[0]

    def old(self, pack: Pack, logprobs: Tensor) -> Tensor:
        """Under the weights that sampled. A rollout that serves one step needs none measured: they are these."""
        return given(pack, "old", self.network) if "old" in pack.examples[0].given else logprobs.detach()

    @torch.no_grad()
    def measured(
        self, groups: list[Example], passes: Passes, measure: Callable[[Pack], dict[str, Tensor]]
    ) -> list[Example]:
        """The groups, given what `measure` finds for each of their answers' tokens."""

        own = passes.share(groups)

        def attempt() -> dict[int, dict[str, Any]]:  # not `passes.map`: a smaller Plan must cut the groups afresh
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

    def evaluation_terms(self, pack: Pack) -> dict[str, Term]:
        """The surrogate losses say nothing of how good answers are, so held out, the loss is minus the reward."""
        totals = {
            name: torch.tensor(mean, dtype=torch.float64) * len(pack.examples) for name, mean in self.figures.items()
        }
        return {name: Term(total, "rows", -1.0 * (name == "reward")) for name, total in totals.items()}

    def stand_in(self, shape: Sequence[int]) -> Example:
        example = super().stand_in(shape)
        levels = {"advantages": 1.0, "reference": -30.0, "values": 0.0, "returns": 0.0}  # no token's gradient dominates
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


def _shown(scores: list[float], update: int | None) -> list[int]:
    """Which answers to save: an update's best and worst, from the 100th on for every tenth, and so on."""
    if update is None:
        return list(range(min(SHOWN, len(scores))))
    due = update % 10 ** max(0, len(str(update)) - 2) == 0
    return list(dict.fromkeys([int(np.argmax(scores)), int(np.argmin(scores))])) if due else []
