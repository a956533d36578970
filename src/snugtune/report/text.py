"""Users' text on a terminal or a page."""

import re
from pathlib import PureWindowsPath

from rich.console import Console, RenderableType
from rich.text import Text

# Control characters other than tab and newline, the marks that reorder text, and what UTF-8 cannot carry.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> Text:
    """`text` as it reads: never markup, and with terminal escapes spelt out instead of obeyed."""
    return Text(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text))


def as_printed(shown: RenderableType) -> str:
    """What a report looks like in a terminal without colours."""
    console = Console(width=100, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(shown)
    return captured.get().rstrip()


def public_name(name: str) -> str:
    """A hub id as it is; of a folder, which a run records by its absolute path, only the last part."""
    path = PureWindowsPath(name)  # it reads both kinds of separator
    return path.name if path.anchor else name
