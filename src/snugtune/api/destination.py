"""Where an export may go, and putting it there."""

from collections.abc import Callable
from pathlib import Path

from snugtune.api.trained import Trained
from snugtune.spec.errors import InputError
from snugtune.spec.run_files import LISTING, RECORD
from snugtune.storage import listing
from snugtune.storage.runs import check_apart, own_files
from snugtune.storage.source import ADAPTER_CONFIG, WEIGHTS, WEIGHTS_INDEX

_WRITTEN_TOGETHER = 2  # seconds between the record and the card of an export that has no list


def check_target(trained: Trained, target: Path, overwrite: bool) -> None:
    """`target` must be new, empty, or an earlier export whose files are as they were written."""
    check_apart(target, [trained.folder, Path(trained.source.base), Path(trained.job.model)])
    if target.is_file():
        raise InputError(f"{target} is a file. Give a folder as --out.")
    if not target.is_dir() or not any(target.iterdir()):
        return
    files, record = listing.listed(target), listing.read_object(target / RECORD)
    # An export that was killed while it replaced another has its list, and no record.
    if own_files(target) or not (record.get("exported") if record else (target / LISTING).is_file()):
        raise InputError(f"{target} is not empty, and snugtune did not export what it holds. Give another --out.")
    if not overwrite:
        raise InputError(f"{target} already holds a model. Give another --out, or pass --overwrite to replace it.")
    for name in {WEIGHTS, WEIGHTS_INDEX, ADAPTER_CONFIG} - files.keys():
        if (target / name).exists():  # transformers would load it with, or in place of, the new weights
            raise listing.in_the_way(target / name)
    edited = listing.changed(target)
    if "README.md" in files and not files["README.md"] and _card_is_newer(target):  # it has no checksum to go by
        edited.append(target / "README.md")
    if edited:
        raise InputError(
            f"{edited[0]} has changed since it was exported, so --overwrite will not replace it. "
            "Move it or delete it, or give another --out."
        )


def _card_is_newer(export: Path) -> bool:
    card, record = export / "README.md", export / RECORD
    return card.is_file() and record.exists() and card.stat().st_mtime > record.stat().st_mtime + _WRITTEN_TOGETHER


def publish(target: Path, write: Callable[[Path], None]) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        listing.remove_partial(listing.partial(target))  # left by an export that was killed
        listing.publish(target, write)
    except OSError as error:
        raise InputError(f"{target} could not be written ({error.strerror}). Give another --out.") from None
