"""Fitting sequences to the limits, and joining those that share a prompt into a trunk with branches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snugtune.data.example import Span


@dataclass(frozen=True)
class Limits:
    """The most tokens that a row may keep."""

    length: int  # of a prompt and its answer
    prompt: int
    total: int | None = None  # of all the sequences of one chat together


def span(tokens: Sequence[int], trained: bool = False) -> Span:
    return Span(np.array(tokens, np.int32), np.full(len(tokens), trained))


def part(whole: Span, start: int, end: int | None = None) -> Span:
    return Span(whole.tokens[start:end], whole.trained[start:end])


def joined(*spans: Span) -> Span:
    return Span(np.concatenate([s.tokens for s in spans]), np.concatenate([s.trained for s in spans]))


def untrained(whole: Span, first: int | None = None) -> Span:
    trained = whole.trained.copy()
    trained[:first] = False
    return Span(whole.tokens, trained)


def shared_length(sequences: Sequence[Span]) -> int:
    """How many tokens all begin with, leaving each at least one of its own."""
    most = min(map(len, sequences)) - 1
    same = np.logical_and.reduce([s.tokens[:most] == sequences[0].tokens[:most] for s in sequences])
    return int(np.append(same, False).argmin())


def forked(sequences: Sequence[Span]) -> tuple[Span, tuple[Span, ...]]:
    """The untrained tokens that all begin with, and the rest of each."""
    shared = min(shared_length(sequences), *(int(np.append(s.trained, True).argmax()) for s in sequences))
    return part(sequences[0], 0, shared), tuple(part(sequence, shared) for sequence in sequences)


def last_answer(sequence: Span) -> tuple[Span, Span]:
    """A sequence as its last answer's prompt, and that answer."""
    starts = np.flatnonzero(sequence.trained[1:] & ~sequence.trained[:-1])
    start = int(starts[-1]) + 1 if len(starts) else 1
    return part(sequence, 0, start), part(sequence, start)


def fits(prompt: Span, answers: Sequence[Span], limits: Limits) -> bool:
    return len(prompt) <= limits.prompt and len(prompt) + max(map(len, answers), default=0) <= limits.length


def fitted(
    prompt: Span, answers: Sequence[Span], limits: Limits, frame: tuple[int, int], closing: int = 0
) -> tuple[Span, tuple[Span, ...]]:
    """The prompt gives way first. `frame` is its opening and header in tokens; `closing` tokens end any answer."""
    opening, header = frame
    room = limits.length - max(map(len, answers), default=0)
    if answers and room < min(len(prompt), (opening > 0) + 1 + header):
        # No cut of the prompt saves the answer, and an answer to no question teaches nothing.
        room = min(max(limits.length // 4, opening + header + limits.length // 8), limits.length // 2)
    prompt = _shortened(prompt, min(room, limits.prompt), opening, header)
    return prompt, tuple(clipped(answer, limits.length - len(prompt), closing) for answer in answers)


def clipped(sequence: Span, length: int, closing: int = 0) -> Span:
    """Its start. An end token goes with the end, or the model would learn to stop in mid-sentence."""
    if len(sequence) <= length:
        return sequence
    return joined(part(sequence, 0, length - closing), part(sequence, len(sequence) - closing))


def _shortened(prompt: Span, keep: int, opening: int, header: int) -> Span:
    """The opening and the end. An opening that would crowd out the question loses its own middle."""
    if len(prompt) <= keep:
        return prompt
    opening = min(opening, len(prompt) - 1)
    tail = min(len(prompt) - opening, keep - (opening > 0), max(keep - opening, header + max(1, keep // 4)))
    front = keep - tail
    start = front - front // 2
    pieces = part(prompt, 0, start), part(prompt, opening - front // 2, opening), part(prompt, len(prompt) - tail)
    return untrained(joined(*pieces))  # an earlier answer in it has lost what it answered
