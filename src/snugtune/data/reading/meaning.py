"""Whether a column that nothing reads could carry meaning, or is plain metadata."""

import re
from functools import lru_cache
from typing import Any, Literal

from snugtune.data.reading.cells import field_key, is_empty, structured, texts_in

Kind = Literal["media", "flag", "pointer", "content", "metadata", "ignored", "unknown"]

_CONTENT = """
    text sentence prompt question query instruction input problem completion answer response output reply solution
    target generation message conversation dialog dialogue chat turn chosen rejected preferred context history system
    tool function reasoning thought thinking rationale cot explanation reflection critique revision correction
    corrected title subject headline body content summary abstract description passage paragraph article document
    choice option premise hypothesis claim evidence hint example prefix suffix translation assistant human persona
    table candidate snippet code schema
"""
_METADATA = """
    id uid uuid guid idx index key hash number num no date time timestamp datetime created updated modified year score
    rating rank reward vote count length len size tokens usage source origin url link path file filename dataset split
    subset version license lang language locale model author annotator category class label intent type kind topic
    tag domain level difficulty quality channel status config finish stop cache signature logprobs start offset
"""
_CONTENT_WORDS, _METADATA_WORDS = frozenset(_CONTENT.split()), frozenset(_METADATA.split())
_MEDIA_WORDS = frozenset(("image", "img", "video", "audio"))
# Each says how much of the row is to be learned, and the value beside it is the one that changes nothing.
_FLAGS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("weight", "sample_weight", "loss", "loss_scale", "train", "kto_tag"), ("1", "1.0", "true")),
    **dict.fromkeys(("loss_mask", "completion_mask", "assistant_masks"), ()),
    "margin": ("0", "0.0"),
}
# The options of a multiple choice, and the words that a row is about. They are short, may be numbers, and may well
# occur in the text, yet the row means little without them.
_POINTER = re.compile(r"(op|opt|option|choice|ending|sol)_?[a-j\d]|[a-e]|word|aspect|entity|term")
BOOKKEEPING = re.compile(r"|unnamed:_\d+|index|idx|id|#|no\.?|row|level_0|index_level_\d+|attention_mask")
_PROSE_WORDS, _LONG_WORDS = 5, 25  # under a name that tells nothing; and under a name for metadata
# Scripts without spaces have about a word in every two characters.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{2}|(?<!\S)[^\w\s]{0,3}[^\W\d_]")


@lru_cache(maxsize=4096)
def kind_named(name: str) -> Kind:
    """What a column's name says of it. "prompt_id" and "source_text" say two things, and so nothing."""
    key = field_key(name)
    if key in _FLAGS:
        return "flag"
    if _POINTER.fullmatch(key):
        return "pointer"
    if BOOKKEEPING.fullmatch(key) or key in ("meta", "metadata", "extra_info"):
        return "ignored"
    words = re.findall(r"[^\W\d_]+", f"{key} {name.casefold()}")
    stems = {*words, *(word.removesuffix("s") for word in words)}
    if stems & _MEDIA_WORDS and not stems & _METADATA_WORDS - {"path", "url", "file", "filename"}:
        return "media"
    content, metadata = bool(stems & _CONTENT_WORDS), bool(stems & _METADATA_WORDS)
    return "unknown" if content == metadata else "content" if content else "metadata"


def is_prose(text: str, words: int = _PROSE_WORDS) -> bool:
    if len(text) < 8:
        return False
    found = len(_WORD.findall(text, 0, 2000))
    return found >= words or (words == _PROSE_WORDS and found >= 3 and text.rstrip()[-1] in ".?!")


def is_metadata_key(key: str, value: Any) -> bool:
    """Within a message, only a name that is known for metadata passes."""
    known = kind_named(key) in ("metadata", "ignored") or key.endswith(("_id", "_signature", "_tokens"))
    return known and key not in ("label", "type", "channel", "reward") and not _has_prose(key, value)


def _has_prose(name: str, value: Any) -> bool:
    kind = kind_named(name)
    words = _LONG_WORDS if kind == "metadata" else _PROSE_WORDS
    return kind != "ignored" and any(is_prose(text, words) for text in texts_in(value))


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?%?\s*|true|false", text, re.IGNORECASE) is not None


def looks_like_content(name: str, cell: Any) -> bool:
    kind = kind_named(name)
    if kind == "ignored" or is_empty(cell):
        return False
    if kind == "pointer":
        return True
    if kind == "flag":
        return str(cell).strip().lower() not in _FLAGS[field_key(name)]
    if kind == "media":
        return (
            cell.strip() != "[]" and not is_number(cell) if isinstance(cell, str) else not isinstance(cell, int | float)
        )
    if isinstance(cell, int | float):
        return False
    value = structured(cell)
    if kind == "content":
        return any(text.strip() not in ("", "[]", "{}") and not is_number(text) for text in texts_in(value))
    return _has_prose(name, value)


def repeats(cell: Any, used: list[str]) -> bool:
    """Whether the cell's text is all within the texts in use; or is a prompt and its answer written out together."""
    texts = list(texts_in(structured(cell)))
    if not texts or all(text in used for text in texts):
        return bool(texts)
    ours, theirs = [_squeezed(text) for text in used if text.strip()], [_squeezed(text) for text in texts]
    whole, other = " ".join(ours), " ".join(theirs)
    paragraphs = (_squeezed(each) for text in used for each in text.split("\n\n"))  # a prompt may be several cells
    return all(text in whole for text in theirs) or (len(ours) > 1 and all(text in other for text in paragraphs))


def _squeezed(text: str) -> str:
    return " ".join(text.casefold().split())
