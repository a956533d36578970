"""Asking a model the prompts of rows that have an answer, and scoring what it says by the job's metric."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from snugtune.api import answers
from snugtune.data import cuts
from snugtune.data.example import Example, Span, place_in_words
from snugtune.data.format import PromptFormat
from snugtune.engine.loop import in_batches
from snugtune.engine.runner import Runner
from snugtune.families.records import context_of
from snugtune.model.network import Network
from snugtune.objectives.metrics import Metric
from snugtune.planner.generation import Generation
from snugtune.planner.workload import Workload
from snugtune.report.plan import PlanReport
from snugtune.rollout.sampler import Sampling
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.kernels import in_words
from snugtune.spec.plan import Plan

SLACK, LEAST_NEW_TOKENS = 16, 256  # An answer may be twice as long as the longest expected one, and this much more.


class Question(NamedTuple):
    """A row's last turn: the tokens that ask it, the answer that the data has, and the prompt as it was written."""

    prompt: Span
    answer: Span
    query: str


def question_of(example: Example, job: Job) -> Question:
    """Of a pair, the chosen answer. In plain text, the prompt is the first token alone."""
    branches = example.branches[:1] if job.task_spec.rows in ("pairs", "rated") else example.branches[-1:]
    return Question(*cuts.last_answer(cuts.joined(example.trunk, *branches)), example.query)


@contextmanager
def aside(network: Network, say: Callable[[str], None], **changes: Any) -> Iterator[Runner]:
    """A Runner for a little work beside training. The run's Plan must stay as it is, so only the sequences can fall."""

    def fewer(plan: Plan) -> Plan | None:
        return replace(plan, sequences=plan.sequences // 2) if plan.sequences > 1 and not network.sharding else None

    runner, plan, fallbacks = Runner(network, fewer), network.plan, network.device.fallbacks
    known = len(fallbacks)
    runner.follow(replace(plan, compiled=False, captured=False, **changes))  # So little work would not repay either.
    try:
        yield runner
    finally:
        if fallbacks[known:]:
            say(in_words(fallbacks[known:]))
        runner.follow(replace(plan, captured=plan.captured and network.can_capture()))
        network.device.release()


class Judge:
    """Scores a model's greedy answers to `rows` by the job's metric. It refuses at once rows that cannot be scored."""

    def __init__(
        self, job: Job, rows: Iterable[Example], tokenizer: Any, format: PromptFormat, ends: Sequence[int]
    ) -> None:
        self.job, self.rows, self.tokenizer, self.format, self.ends = job, rows, tokenizer, format, tuple(ends)
        self.metric, self.count, self.longest_prompt, longest_answer = Metric(job.metric), 0, 0, 0
        for example in self._answerable():
            question, place = question_of(example, job), place_in_words(example.row, example.file)
            if len(question.prompt) < 2:
                raise InputError(f"A metric scores answers to prompts, but {place} is plain text. Leave out --metric.")
            self.metric.check_expected(self._expected(question), place)
            self.count, self.longest_prompt = self.count + 1, max(self.longest_prompt, len(question.prompt))
            longest_answer = max(longest_answer, len(question.answer))
        if not self.count:
            raise InputError("A metric scores against desirable answers, and these rows have none. Leave out --metric.")
        least = 0 if self.metric.wants_whole_answer else LEAST_NEW_TOKENS
        self.new_tokens = job.max_new_tokens or max(least, 2 * longest_answer + SLACK)

    def _answerable(self) -> Iterator[Example]:
        """An answer that is rated undesirable is not one to expect."""
        return (example for example in self.rows if example.label != 0)

    def _expected(self, question: Question) -> str:
        written = question.answer.tokens[question.answer.trained].tolist()
        return answers.text_of(self.tokenizer, self.format, written, self.ends, question.prompt.tokens)

    def scores(self, network: Network, report: PlanReport, say: Callable[[str], None]) -> dict[str, float]:
        """The metric's mean, and the share of answers that ran into their limit. Every process calls it."""
        total = cut = 0.0
        group = network.device.group
        with aside(network, say, sequences=self._sequences(network, report)) as runner:
            for batch in in_batches(self._answerable()):
                questions = [question_of(example, self.job) for example in batch]
                found = self._answered(runner, questions)
                pairs = list(zip(found, questions, strict=True)) if group.leads else []
                total += group.together(lambda pairs=pairs: self._total(pairs))[0]  # type: ignore[misc]
                cut += sum(not answer["ended"] for answer in found)
        return {self.job.metric_name: total / self.count, "cut_fraction": cut / self.count}

    def _total(self, pairs: Sequence[tuple[dict[str, Any], Question]]) -> float:
        return sum(self.metric(answer["text"], self._expected(question), question.query) for answer, question in pairs)

    def _sequences(self, network: Network, report: PlanReport) -> int:
        """How many answers can be written at once, in what the budget leaves between two updates."""
        new = max(1, min(self.new_tokens, context_of(network.config) - self.longest_prompt))
        workload = Workload(((self.longest_prompt,),), self.longest_prompt, 1, 1, new_tokens=new, held_out=self.count)
        generation = Generation(report.planning.profiler, workload)
        resting = report.phases.get("evaluate", report.peak_bytes)
        room = report.budget_bytes - resting - generation.working(replace(network.plan, sequences=generation.most))
        fitting = min(generation.most, room // 2 // generation.slot)  # Half is left for the allocator's gaps.
        return max(1, min(network.device.group.gather(fitting)))

    def _answered(self, runner: Runner, questions: Sequence[Question]) -> list[dict[str, Any]]:
        """Processes divide the prompts."""
        network, group = runner.network, runner.network.device.group
        share = -(-len(questions) // group.size)
        mine = range(len(questions))[group.rank * share :][:share]
        context = context_of(network.config)

        def write() -> list[dict[str, Any]]:
            found: dict[int, dict[str, Any]] = {}
            # Only a prompt near the end of the context has less room, and it must not take the others' away.
            rooms = [max(1, min(self.new_tokens, context - len(question.prompt))) for question in questions]
            for room in sorted(set(rooms)):  # Processes that share a model must all sample as often.
                places = [place for place in mine if rooms[place] == room]
                prompts = [questions[place].prompt for place in places]
                found |= zip(
                    places, answers.generate(runner, self.format, prompts, Sampling(room, self.ends, 0.0)), strict=True
                )
            return [found[place] for place in mine]

        return list(chain(*(group.gather(write()) if network.sharding else group.together(write))))
