"""What a scan found, as counts for each source and as notes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugtune.data.cuts import Limits
from snugtune.data.images.placing import ImageLoad, Placer
from snugtune.data.lengths import Lengths
from snugtune.data.records import counted
from snugtune.data.store import Checker, Store
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

_SHOWN = 12  # sources in a note


class SourceCount(NamedTuple):
    """What one source gave. Each window of a long text is a row, and of a stream only the first rows are counted."""

    name: str
    rows: int
    rows_held_out: int
    rows_dropped: int
    weight: float


def source_counts(store: Store, held: NDArray[np.bool_]) -> tuple[SourceCount, ...]:
    return tuple(
        SourceCount(source.name, stop - start, int(held[start:stop].sum()), dropped, source.weight)
        for source, start, stop, dropped in store.parts
    )


def source_notes(store: Store, per_epoch: int | None = None) -> Iterator[str]:
    """`per_epoch` is how many rows an epoch has, of those to train on."""
    parts = store.parts
    weighted = any(part.source.weight != 1 for part in parts)
    if len(parts) > 1 or weighted:
        each = [
            f"{source.name} {stop - start:,}" + f" (weight {source.weight:g})" * (source.weight != 1)
            for source, start, stop, _ in parts[:_SHOWN]
        ]
        more = f", and {len(parts) - _SHOWN:,} more" if len(parts) > _SHOWN else ""
        epoch = f" An epoch has {counted(per_epoch or 0, 'row')}." if weighted else ""
        yield f"Rows {'' if per_epoch else 'to evaluate on '}by source: {', '.join(each)}{more}.{epoch}"
    if len(parts) > 1:
        _, first, same = np.unique(np.frombuffer(store.digests, np.uint64), return_index=True, return_inverse=True)
        starts = np.repeat([part.start for part in parts], [part.stop - part.start for part in parts])
        if len(again := np.flatnonzero(first[same] < starts)):
            yield f"Rows that an earlier source has too: {len(again):,}, such as {store.place(int(again[0]))}."


def image_notes(placer: Placer, load: ImageLoad | None, job: Job, for_training: bool) -> Iterator[str]:
    """What the images cost, and what a smaller size would."""
    if load is None:
        if for_training and (asked := [name for name in ("max_image_size", "tune_vision") if getattr(job, name)]):
            raise InputError(f"{asked[0]} is for rows with images, and these have none.\nLeave it out.")
        return
    largest, counts = load.largest, placer.tally.counts
    note = (
        f"{counted(counts['rows'], 'row')} with {counted(counts['images'], 'image')}. The costliest, of "
        f"{largest.width:,} x {largest.height:,} pixels, takes {placer.length([largest]):,} tokens."
    )
    if side := next(load.smaller_sides(), None):
        share = load.capped(side).slots / load.slots
        note += f" --max-image-size {side} would leave {share:.0%} of that, and changes the results."
    yield note


def findings(store: Store, checker: Checker, lengths: Lengths, limits: Limits) -> Iterator[str]:
    name = store.name
    if checker.dropped:
        yield f"Left out {counted(checker.dropped, 'bad row')}. The first: {checker.first_fault}"
    if checker.windows and checker.windows.rows_split:
        windows = checker.windows
        yield (
            f"{name}: split {counted(windows.rows_split, 'long text')} into {counted(windows.made, 'window')} of at "
            f"most {windows.size:,} tokens. Each counts as a row, and --max-length sets their size."
        )
    if lengths.first_cut is not None:
        prompts = f" ({limits.prompt:,} for a prompt)" if limits.prompt < limits.length else ""
        yield (
            f"{name}: cut {'' if lengths.exact else 'at least '}{lengths.cut:,} of {counted(len(store), 'row')} to "
            f"{limits.length:,} tokens{prompts}, such as {store.place(lengths.first_cut)}."
        )
    if store.identical:
        yield f"{name}: chosen and rejected are identical in {counted(store.identical, 'pair')}, which teach nothing."
    if lengths.made_identical:
        yield f"{name}: the cut made {counted(lengths.made_identical, 'pair')} identical. Raise --max-length."
    if special := store.with_special + (checker.windows.with_special if checker.windows else 0):
        yield f"{name}: a special token's text is in {counted(special, 'row')}, and is read as plain text."
