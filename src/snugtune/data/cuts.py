"""Fitting sequences to the limits, and joining those that share a prompt into a trunk with branches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from snugtune.data.example import Span
from snugtune.data.records import BadRow

_AROUND_IMAGES = 2  # tokens that open an image or close it, and stay with it in a cut


@dataclass(frozen=True)
class Limits:
    """The most tokens that a row may keep."""

    length: int  # of a prompt and its answer
    prompt: int
    total: int | None = None  # of all the sequences of one chat together


def span(tokens: Sequence[int], trained: bool = False) -> Span:
    return Span(np.array(tokens, np.int32), np.full(len(tokens), trained))


def part(whole: Span, start: int, end: int | None = None) -> Span:
    first, last, _ = slice(start, end).indices(len(whole))
    images = tuple(each.moved(-first) for each in whole.images if first < each.stop and each.start < last)
    assert all(each.start >= 0 and each.stop <= last - first for each in images), "an image is never parted"
    return Span(whole.tokens[start:end], whole.trained[start:end], images)


def joined(*spans: Span) -> Span:
    starts = accumulate(map(len, spans), initial=0)
    images = tuple(each.moved(start) for s, start in zip(spans, starts, strict=False) for each in s.images)
    return Span(np.concatenate([s.tokens for s in spans]), np.concatenate([s.trained for s in spans]), images)


def untrained(whole: Span, first: int | None = None) -> Span:
    trained = whole.trained.copy()
    trained[:first] = False
    return replace(whole, trained=trained)


def shared_length(sequences: Sequence[Span]) -> int:
    """How many tokens all begin with, leaving each at least one of its own."""
    most = min(map(len, sequences)) - 1
    first = sequences[0].identity()[:most]
    differing = ((s.identity()[:most] != first).nonzero()[0] for s in sequences[1:])
    return min((int(places[0]) for places in differing if len(places)), default=len(first))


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
    if prompt.images:
        return _fitted_around_images(prompt, answers, limits, frame, closing)
    opening, header = frame
    room = limits.length - max(map(len, answers), default=0)
    if answers and room < min(len(prompt), (opening > 0) + 1 + header):
        # No cut of the prompt saves the answer, and an answer to no question teaches nothing.
        room = min(max(limits.length // 4, opening + header + limits.length // 8), limits.length // 2)
    prompt = _shortened(prompt, min(room, limits.prompt), opening, header)
    return prompt, tuple(clipped(answer, limits.length - len(prompt), closing) for answer in answers)


def _fitted_around_images(
    prompt: Span, answers: Sequence[Span], limits: Limits, frame: tuple[int, int], closing: int
) -> tuple[Span, tuple[Span, ...]]:
    """Only text gives way, since an answer may be about any of the images."""
    keep = np.zeros(len(prompt), bool)
    for each in prompt.images:
        keep[max(0, each.start - _AROUND_IMAGES) : each.stop + _AROUND_IMAGES] = True
    taken = int(keep.sum())
    rest = Limits(limits.length - taken, limits.prompt - taken)
    if rest.prompt <= sum(frame) or (answers and rest.length <= 2 * (sum(frame) + 1)):
        cause = f"its images take {taken:,} tokens, which leaves no room for its text within {limits.prompt:,}"
        raise BadRow(cause, "Raise --max-length or --max-prompt-length, give a --max-image-size")
    places = np.flatnonzero(~keep)  # These go through the cut in the place of the text's tokens.
    text, cut = fitted(Span(places.astype(np.int32), prompt.trained[places]), answers, rest, frame, closing)
    if len(text) == len(places):
        return prompt, cut
    keep[text.tokens] = True
    images = tuple(each.moved(-int((~keep[: each.start]).sum())) for each in prompt.images)
    return untrained(Span(prompt.tokens[keep], prompt.trained[keep], images)), cut


def clipped(sequence: Span, length: int, closing: int = 0) -> Span:
    """Its start. An end token goes with the end, or the model would learn to stop in mid-sentence."""
    if len(sequence) <= length:
        return sequence
    length = min([length, *(each.start for each in sequence.images if each.start < length <= each.stop)])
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
