"""A chat in a terminal: a line is a turn."""

import sys
from collections.abc import Iterator
from typing import IO, Any

from snugtune.report.text import plain
from snugtune.spec.errors import InputError

HELP = (
    "End a line with \\ to go on in the next. /image PATH shows an image with your next turn, /reset starts again, "
    "and /exit or Ctrl-D ends the chat."
)


def talk(chat: Any, out: IO[str] | None) -> Iterator[dict[str, Any]]:
    """Read turns from standard input until it ends, and yield each answer. It goes to `out` as it is written."""
    typed, images = sys.stdin.isatty(), list[str]()

    def write(text: str) -> None:
        if out:
            print(plain(text).plain, end="", file=out, flush=True)

    def tell(text: str, end: str = "\n") -> None:
        print(plain(text).plain, end=end, file=sys.stderr, flush=True)

    if typed:
        tell(HELP)
    while True:
        if typed:
            tell(f"The result of {chat.waiting[0]}: " if chat.waiting else "You: ", "")
        turn = _turn()
        if turn is None or turn.strip() in ("/exit", "/quit"):
            if images and not typed:
                raise InputError("The input ends with an image, and no turn to show it with.\nAdd a question after it.")
            return
        if turn.strip() == "/reset":
            chat.reset()
            images = []
        elif turn.split()[:1] == ["/image"]:
            images.append(turn.strip().removeprefix("/image").strip(" \t\"'"))  # A terminal quotes a dropped file.
        elif turn.strip():
            shown, images = images, []
            try:
                answer = chat.say(turn, write, shown)
            except (InputError, KeyboardInterrupt) as error:
                if not typed:
                    raise
                tell(f"\n{error or 'Stopped.'} That turn is forgotten.")
                continue
            if answer:
                write("\n")
                if not answer["ended"]:
                    tell("The answer was cut short. --max-new-tokens allows a longer one.")
                yield answer


def _line() -> str:
    try:
        return sys.stdin.readline().encode().decode()
    except UnicodeError:
        raise InputError("A line of the input is not UTF-8. Convert it, as iconv does.") from None


def _turn() -> str | None:
    lines = []
    while line := _line():
        line = line.rstrip("\r\n")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            break
    return "\n".join(lines) if lines else None
