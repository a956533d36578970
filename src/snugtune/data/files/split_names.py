"""Which of a folder's files, or of a workbook's sheets, are for training and which for evaluation, by their names."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import PurePath

from snugtune.data.records import Reading
from snugtune.spec.entries import DOCUMENT_SUFFIXES, SUFFIXES, suffix_of

TRAINING = ("train", "training")
# In order of preference.
_VALIDATION = ("validation", "valid", "val", "dev", "eval")
EVALUATION = (*_VALIDATION, "test", "testing", "tests", "evaluation", "evals", "holdout", "heldout")
_PAGES, _TOPICS = (".md", ".markdown"), {"training", "testing", "tests", "dev", "evaluation", "evals", "validation"}
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "of", "rows", "text", "corpus", "raw", "sft"}
_JOINED = re.compile(rf"({'|'.join((*TRAINING, *EVALUATION))})(?:set|data)")


def words_of(name: str) -> list[str]:
    """Of "myTestSet-01" they are my, test and set."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[ _-]out", r"\1out", spaced))
    return [joined[1] if (joined := _JOINED.fullmatch(word)) else word for word in words]


def splits_of(names: Sequence[PurePath], asked: Collection[str] = ()) -> list[str | None]:
    """Each name's split, if it has one. The words in `asked` are a glob's own, and tell no file from another.

    A name is a split's if it says nothing else (train-01), or if another differs from it in that word alone (wiki.test
    beside wiki.train). That keeps topics such as staff-training and blood-test out. A table is seldom named for a
    topic, so there an evaluation word is enough; and so is "train", once there are evaluation files.
    """
    marks = {*TRAINING, *EVALUATION}.difference(asked)
    parts = [[words_of(part) for part in (*name.parent.parts, _stem(name))] for name in names]
    if not any("train" in part for each in parts for part in each):
        parts = [
            _as_topics(each) if suffix_of(name) in _PAGES else each for name, each in zip(names, parts, strict=True)
        ]
    found = [[word for part in each for word in part if word in marks] for each in parts]
    rests = [tuple(word for part in each for word in part if word not in marks) for each in parts]
    siblings = defaultdict(set)
    for rest, words in zip(rests, found, strict=True):
        siblings[rest].add(tuple(words))
    splits: list[str | None] = []
    tables = [suffix_of(name) not in DOCUMENT_SUFFIXES for name in names]
    for each, words, rest, table in zip(parts, found, rests, tables, strict=True):
        bare = [word for part in each if set(part) <= marks | _FILLERS for word in part if word in marks]
        sure = words if len(siblings[rest]) > 1 else bare or [w for w in words if table and w in EVALUATION]
        splits.append(sure[-1] if sure else None)
    if any(split in EVALUATION for split in splits):
        loose = ["train" if table and "train" in words else None for words, table in zip(found, tables, strict=True)]
        splits = [split or otherwise for split, otherwise in zip(splits, loose, strict=True)]
    return splits


def _as_topics(parts: list[list[str]]) -> list[list[str]]:
    """A manual has pages on training and on testing. In capitals, these words mark no split."""
    return [[word.upper() if word in _TOPICS else word for word in part] for part in parts]


def _stem(name: PurePath) -> str:
    return re.sub(r"(?i)\.[a-z]+(\.gz)?$", "", name.name) if suffix_of(name) in SUFFIXES else name.name


def reasons_to_pass_over(splits: Sequence[str | None], reading: Reading, keep_unsplit: bool = False) -> list[str]:
    """For each of these, why it is not to be read; or nothing, if it is."""
    if reading.every_row:
        return [""] * len(splits)
    if reading.for_eval:
        groups: list[Sequence[str | None]] = [_VALIDATION, EVALUATION, [None], TRAINING]
    else:
        groups = [(*TRAINING, None) if keep_unsplit else TRAINING, [None]]
    wanted = next((group for group in groups if any(split in group for split in splits)), ())
    other = "outside the evaluation split" if reading.for_eval else "outside the training split"
    return ["" if s in wanted else "for evaluation" if s in EVALUATION and reading.trains else other for s in splits]
