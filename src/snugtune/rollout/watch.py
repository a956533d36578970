"""Lists of messages that notice how a reward function uses them.

`len(completion)` and `"yes" in completion` work on a list as well as on a string, so a function that was written for
strings would give wrong numbers and no error. What gives it away is that it never looks inside a message.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from types import FrameType
from typing import Any

_WANTED_TEXT = re.compile(r"\bstr(ing)?\b.*\blist\b")


class Watch:
    """What one call of a function did with the chats that it was given."""

    def __init__(self, true_lists: bool) -> None:
        self.true_lists = true_lists  # then only the messages are watched
        self.looked_up = False  # a message's field, by its name
        self.copied = False  # a whole message, as json.dumps and pickle do
        self.searched = False  # a chat for a string, which it can never hold
        self.used_as_text = False  # in any way that suits a string

    @property
    def read(self) -> bool:
        """A copy may be read out of sight. But one that goes with a search for a string was only made for a log."""
        return self.looked_up or (self.copied and not self.searched)

    def compared_with(self, other: object) -> None:
        if isinstance(other, str):
            self.searched = self.used_as_text = True

    @contextmanager
    def for_swallowed_errors(self) -> Iterator[None]:
        """`re` and `json` refuse a list without touching it, and many rewards catch that error and give a low score."""

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            frame.f_trace_lines = False
            if event == "exception" and argument[0] is TypeError and _WANTED_TEXT.search(str(argument[1])):
                self.used_as_text = True
            return None if self.read else trace

        if sys.gettrace():  # A debugger is at work.
            yield
            return
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(None)

    def over(self, parts: list[Any]) -> list[Any]:
        """A watched copy of each chat. Strings stay as they are."""
        return [self._chat(part) if isinstance(part, list) else part for part in parts]

    def _chat(self, chat: list[dict[str, Any]]) -> list[Any]:
        messages = [_Message(self, message) for message in deepcopy(chat)]
        return messages if self.true_lists else _Chat(self, messages)


class _Message(dict[str, Any]):
    def __init__(self, watch: Watch, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self._watch = watch

    def __eq__(self, other: object) -> bool:
        """`"yes" in chat` comes here too, for each message."""
        self._watch.compared_with(other)
        self._watch.looked_up |= isinstance(other, dict)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy, or a pickle for another process, is a true dict."""
        return dict, (dict(self.items()),)


class _Chat(list[Any]):
    def __init__(self, watch: Watch, messages: list[Any]) -> None:
        super().__init__(messages)
        self._watch = watch

    def __getattribute__(self, name: str) -> Any:
        # isinstance(chat, str) asks for __class__, as json.loads does before it raises.
        if name == "__class__" or (not name.startswith("_") and hasattr(str, name)):
            self._watch.used_as_text = True
        return super().__getattribute__(name)

    def __getitem__(self, index: Any) -> Any:
        self._watch.used_as_text |= isinstance(index, slice)
        return super().__getitem__(index)

    def __eq__(self, other: object) -> bool:
        self._watch.compared_with(other)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        """TRL's functions often guard against an empty chat, so this does not count as asking for its length."""
        return True

    def __float__(self) -> float:
        self._watch.used_as_text = True
        raise TypeError("a list is not a number")

    def __int__(self) -> int:
        return int(float(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (super().copy(),)


def _noting(kind: type, sign: str, methods: str) -> None:
    """Have each of the methods that `kind` inherits set this sign of the Watch."""

    def noted(inherited: Any) -> Any:
        def method(self: Any, *arguments: Any) -> Any:
            setattr(self._watch, sign, True)
            return inherited(self, *arguments)

        return method

    for name in methods.split():
        setattr(kind, name, noted(getattr(kind, name)))


_noting(_Message, "looked_up", "__getitem__ __contains__ get pop setdefault")
_noting(_Message, "copied", "__iter__ __or__ keys values items copy")
_noting(_Chat, "used_as_text", "__len__ __str__ __format__")
# An error in the user's function then names the types that it knows.
_Message.__name__, _Chat.__name__ = "dict", "list"
