"""Data sets on the hub: NAME@REVISION:SUBSET:SPLIT, of which only NAME is needed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

from snugtune.data.files.objects import open_object
from snugtune.data.records import Reading, Records, Source
from snugtune.spec.errors import InputError, SnugtuneError

HUB_NAME = re.compile(
    r"(?P<repository>[\w.-]+(?:/[\w.-]+)?)(?:@(?P<revision>[^:@\s]+))?"
    r"(?::(?P<subset>[\w.-]*))?(?::(?P<split>[\w.+%:()\[\] -]+))?(?:@(?P<last>[^:@\s]+))?"
)
_ROWS = re.compile(r"([\w.-]+)\[(\d[\d_]*)?:(\d[\d_]*)\]")


def open_hub(parts: re.Match[str], reading: Reading) -> Source:
    import datasets

    name, split = parts[0], parts["split"]
    if parts["revision"] and parts["last"]:
        raise InputError(f"{name} names two revisions.\nKeep one, as in NAME@REVISION:SUBSET:SPLIT.")
    options = {"revision": revision} if (revision := parts["revision"] or parts["last"]) else {}
    rows = None
    if reading.streaming:
        options["streaming"] = True
        # `datasets` takes no slice of a stream.
        if split and "[" in split and not (rows := _ROWS.fullmatch(split)):
            raise InputError(
                f"{name}: a stream's length is not known, so its slice must count rows from the start, as in "
                "train[:1000].\nWrite it so, or leave out --streaming."
            )
        split = rows[1] if rows else split
    with _explained(f"{name} is not a file or folder here, and did not load as a hub data set"):
        loaded = datasets.load_dataset(parts["repository"], parts["subset"] or None, split=split, **options)
    source = open_object(loaded, name, reading)

    def read() -> Records:
        with _explained(f"{name} could not be read to its end"):
            yield from islice(source.read(), *((int(rows[2] or 0), int(rows[3])) if rows else (None,)))

    # A slice has an end, so it is kept as a file's rows are. Only its own rows are fetched.
    return replace(source, read=read, stream=source.stream and not rows)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except SnugtuneError:
        raise
    except Exception as error:  # The hub's client, its HTTP library and each file format have errors of their own.
        raise InputError(
            f"{what}: {str(error).strip()[:400]}\nCheck the name (NAME, NAME:SUBSET, NAME:SUBSET:SPLIT or "
            'NAME@REVISION::SPLIT[:100]). For a gated data set, run "hf auth login".'
        ) from None
