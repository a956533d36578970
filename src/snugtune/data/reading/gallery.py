"""A row's images, from its image columns and its messages' parts, each read and put in its place in the chat."""

import base64
import binascii
import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from snugtune.data.chats import Chat, as_chat
from snugtune.data.images.image import Image, encoded, read_image
from snugtune.data.images.marks import CLOSE, OPEN, TAG, keys_in, mark
from snugtune.data.reading.cells import Cells, Fields, field_key, fields, is_empty
from snugtune.data.reading.image_columns import (
    BASE64,
    FILE,
    NAMED,
    folders_of,
    found_in,
    has_pixels,
    is_blank,
    items_in,
    looks_like_images,
)
from snugtune.data.records import BadRow, Reading, column_key, kind_of, listed, plain_value, quoted
from snugtune.data.rows import Row
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

MAX_IMAGES = 64  # in a row
ASK_ONE_QUESTION = "To ask the same of every image, give --prompt-template 'Describe it.' and the --answer-column"
_PART_TYPES = ("image", "image_url", "input_image")
# The keys under which a file, its bytes or its address may lie, at any depth. Bytes win over the name that they had.
_SOURCES = ("bytes", "data", "base64", "image", "image_url", "url", "path", "value", "source", "inline_data")
_ELSEWHERE = ("file_data", "file_uri", "s3_location", "uri")
_BESIDE = ("type", "mime_type", "media_type", "format", "detail")
_ANY_BASE64 = re.compile(f"data:[^,]{{0,100}};base64,|{BASE64.pattern}")
# A place for one of the column's images. A part may say for which, from 0, and a tag as in MMMU, from 1.
_WAITING = re.compile(f"{OPEN}#(\\d*){CLOSE}|<image(?: ([1-9]\\d?))?>")
_INLINE = re.compile(f"<img>({FILE.pattern})</img>", re.IGNORECASE)  # as Qwen-VL and ms-swift name a file in the text


def is_image_part(kind: str | None, block: Fields) -> bool:
    """Gemini's and Bedrock's parts have no type."""
    if kind is not None:
        return kind in _PART_TYPES
    inner = block.get("inline_data") or block.get("file_data")
    return "image" in block or (isinstance(inner, dict) and "image/" in str(fields(inner, "").get("mime_type")))


class Gallery:
    """Reads the images of one source's rows, a row at a time. `obstacle` is why the job takes none, if it does not."""

    def __init__(
        self, source: str = "", obstacle: str = Reading.no_images, keys: Collection[str] = (), job: Job | None = None,
        placed: Sequence[str] = (),
    ) -> None:  # fmt: skip
        """`keys` are the columns that have images in the first rows. A template has `placed` some, in this order."""
        self._source, self.obstacle, self._keys, self._placed = source, obstacle, keys, placed
        self._named = bool(job and job.image_column and column_key(job.image_column) in keys)
        # Someone who leaves out the images has asked to train on the text as it stands.
        self._reads_tags = bool(job and not any(NAMED.fullmatch(column_key(name)) for name in job.ignore_columns))
        self._found: dict[str, Image] = {}

    @cached_property
    def _folders(self) -> list[Path]:
        return folders_of(self._source)

    def columns(self, cells: Cells) -> list[str]:
        """Those of a row's keys whose cells are images. A column with the usual name may begin after the first rows."""
        later = () if self._named else (key for key in cells if key not in self._keys and NAMED.fullmatch(key))
        return [*(key for key in self._keys if key in cells), *(key for key in later if looks_like_images(cells[key]))]

    def part(self, block: Fields, what: str) -> str:
        """The text that stands for an image part. What has been read is taken out of `block`."""
        if self.obstacle:
            raise BadRow(f"{what} has an image, but {self.obstacle}", "Remove that part")
        index = block.pop("index", "")
        given = {key: block.pop(key) for key in (*_SOURCES, *_ELSEWHERE, *_BESIDE) if key in block}
        if any(not is_empty(given[key]) for key in given if key not in _BESIDE):
            return self._marked(given)
        if index != "" and not (isinstance(index, int) and 0 <= index < MAX_IMAGES):
            raise BadRow(f"{what} has an image with the index {quoted(index)}")
        return f"{OPEN}#{index}{CLOSE}"

    def attached(self, row: Row, cells: Cells, keys: list[str]) -> Row:
        """The row with the images of its parts, and with those of the columns `keys` put in their places."""
        asked = [message["content"] for chat in row.chats() for message in chat if message["role"] != "assistant"]
        asked += [row.prompt] if isinstance(row.prompt, str) else []
        inline = self._reads_tags and any("<img>" in text and _INLINE.search(text) for text in asked)
        given = []
        if keys:
            with _or_ignoring([key for key in keys if not (self._named or NAMED.fullmatch(key))]):
                given = [self._marked(each) for each in self._listed(cells, keys)]
        if not (given or inline or self._found or any(OPEN in m["content"] for chat in row.chats() for m in chat)):
            if self._reads_tags and any(_awaits_an_image(text, surely=bool(keys)) for text in asked):
                fix = "Give one (--image-column names its column); to keep the tag as text, give --ignore-columns image"
                raise BadRow(f"it has an {TAG} tag, but no image", fix)
            return row
        if not row.chats() and not isinstance(row.prompt, str):
            with _or_ignoring(keys):
                raise BadRow("it has an image, but no question about it", ASK_ONE_QUESTION)
        if isinstance(row.prompt, str):
            answers: Any = row.answers
            row = row._replace(
                prompt=as_chat(row.prompt, "user"), answers=tuple(as_chat(a, "assistant") for a in answers)
            )
        messages = [message for chat in row.chats() for message in chat]
        for message in (each for each in messages if inline and each["role"] != "assistant"):
            with _or_ignoring(["image"]):
                message["content"] = _INLINE.sub(lambda found: self._marked(found[1]), message["content"])
        _fill(messages, given, tags=bool(given))
        used = [key for chat in row.chats() for key in keys_in(chat)]
        if len(used) > MAX_IMAGES:
            raise _too_many()
        if not self._found.keys() >= set(used):
            raise BadRow("its text holds the character U+FDD1, which marks images here", "Remove that character")
        if len(row.answers) == 2 and any(keys_in(chat) for chat in row.chats()[1:]):
            raise BadRow("it has an image that only one of its two answers would see", "Move it into the prompt")
        if any(keys_in([m]) for chat in row.chats() for m in chat if m["role"] not in ("user", "tool")):
            raise BadRow("it has an image in an answer or a system message", "Move it into a user's message")
        return row._replace(images={key: self._found[key] for key in used} or None)

    def begin_row(self) -> None:
        self._found = {}

    def _listed(self, cells: Cells, keys: list[str]) -> list[Any]:
        filled = [key for key in keys if not (is_empty if self._named else is_blank)(cells[key])]
        is_placed = set(filled) <= set(self._placed)
        numbered = is_placed or all(key[-1].isdigit() for key in filled)
        if len(filled) > 1 and not numbered and len(whole := [key for key in filled if has_pixels(cells[key])]) == 1:
            filled = whole  # The others have the names that those images once had.
        if len(filled) > 1 and not numbered:
            raise InputError(
                f"{self._source}: {listed(filled)} may each hold a row's images.\nChoose with --image-column."
            )
        images = []
        for key in sorted(filled, key=self._placed.index if is_placed else lambda key: (len(key), key)):
            cell = cells[key]
            if getattr(cell, "ndim", 0) > 1:
                raise BadRow(f"the {quoted(key)} cell is an array of pixels", "Make it a PIL image or a file")
            images += items_in(cell, f"the {quoted(key)} cell")
        if len(images) > MAX_IMAGES:
            raise _too_many()
        return images

    def _marked(self, given: Any) -> str:
        if len(self._found) > MAX_IMAGES:
            raise _too_many()
        image = read_image(self._located(plain_value(given)))
        self._found[image.key] = image
        return mark(image.key)

    def _located(self, given: Any) -> str | bytes:
        """An absolute path, or the file's bytes."""
        if isinstance(given, dict):
            known = {field_key(key): value for key, value in given.items() if not is_empty(value)}
            if unknown := known.keys() - {*_SOURCES, *_ELSEWHERE, *_BESIDE}:
                raise BadRow(f"an image has the key {quoted(min(unknown))}, which snugtune does not know", "Remove it")
            return self._located(next((known[key] for key in (*_SOURCES, *_ELSEWHERE) if key in known), None))
        if isinstance(given, bytes | bytearray | memoryview):
            return bytes(given)
        if hasattr(given, "getbands"):  # a PIL image
            return encoded(given)
        if not isinstance(given, str | os.PathLike):
            raise BadRow(f"an image is {kind_of(given)}", "Give a path, a data URL, bytes or a PIL image")
        text = str(given).strip()
        if found := _ANY_BASE64.match(text):
            try:
                return base64.b64decode(text[found.end() :])
            except (binascii.Error, ValueError):
                raise BadRow("an image's base64 is cut short or damaged", "Encode it again") from None
        if re.match(r"(?!file:)[a-zA-Z][a-zA-Z0-9+]+://", text):
            raise BadRow(
                f"the image {quoted(text)} is a web address, which is never fetched", "Download it and give its path"
            )
        if path := found_in(self._folders, text):
            return path
        where = "" if Path(text).is_absolute() else f" in {' or '.join(map(str, dict.fromkeys(self._folders)))}"
        raise BadRow(f"there is no image file {quoted(text)}{where}", "Correct its path")


@contextmanager
def _or_ignoring(keys: Sequence[str]) -> Iterator[None]:
    """What was only taken for an image may not have been meant as one."""
    try:
        yield
    except BadRow as fault:
        fault.fix += "".join(f", give --ignore-columns {shlex.quote(key)}" for key in keys[:1])
        raise


def _awaits_an_image(text: str, surely: bool) -> bool:
    """In a file without images, only a tag at either end counts, since one within the text may be SVG's."""
    return TAG in text and (surely or text.lstrip().startswith(TAG) or text.rstrip().endswith(TAG))


def _too_many() -> BadRow:
    return BadRow(f"it has over the limit of {MAX_IMAGES} images", "Split the row")


def _fill(messages: Chat, given: list[str], tags: bool) -> None:
    """Put the marks `given` in the places that wait for them, or else before the first question."""
    askers = [message for message in messages if message["role"] != "assistant"]
    places = [found for each in askers for found in _WAITING.finditer(each["content"]) if tags or OPEN in found[0]]
    answers = "".join(message["content"] for message in messages if message["role"] == "assistant")
    if f"{OPEN}#" in answers or (TAG in answers and len(places) < len(given)):
        raise BadRow("it has an image in an answer", "Move it into a user's message")
    if not places:
        if missing := [each for each in given if not any(each in message["content"] for message in askers)]:
            question = next((message for message in askers if message["role"] == "user"), None)
            if question is None:
                raise BadRow("it has an image, but no user message to show it in", "Add one")
            question["content"] = "".join(missing) + question["content"]
        return
    wanted = [int(found[2]) - 1 if found[2] else int(found[1] or number) for number, found in enumerate(places)]
    if set(wanted) != set(range(len(given))):
        cause = f"its messages have places for {len(set(wanted))} images, and it gives {len(given)}"
        raise BadRow(cause, f"Write one {TAG} for each image, in their order")
    marks = (given[index] for index in wanted)
    for message in askers:
        message["content"] = _WAITING.sub(lambda _: next(marks), message["content"])
