"""A chat's trained turns as texts, each turn after exactly the prompt that would ask for it."""

from collections.abc import Callable

from snugtune.data.chats import Chat, Message, is_trained
from snugtune.data.records import BadRow
from snugtune.data.tokens import Marked

Turn = Callable[[Chat, Message], tuple[str, str]]  # from a history and its answer, to their texts
_STRETCH = 4  # trained turns that are rendered together


def texts_of(chat: Chat, turn: Turn) -> list[Marked]:
    """That is one text, unless the template rewrites earlier turns."""
    trained = [index for index in range(1, len(chat)) if is_trained(chat[index])]
    if len(trained) > 2 * _STRETCH and (whole := _spliced(chat, trained, turn)):
        return [whole]
    return turn_by_turn(chat, trained, turn)


def turn_by_turn(chat: Chat, trained: list[int], turn: Turn) -> list[Marked]:
    """Renders the whole history for each turn, so its cost grows with the square of the messages."""
    texts: list[Marked] = []
    for index in trained:
        prompt, answer = turn(chat[:index], chat[index])
        ranges = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
        texts.append((prompt + answer, [*ranges, (len(prompt), len(prompt) + len(answer))]))
    return texts


def _spliced(chat: Chat, trained: list[int], turn: Turn) -> Marked | None:
    """The same in linear time, from stretches that overlap by a turn and are each rendered after the chat's opening.

    None unless the pieces add up to exactly the text that the template makes of the whole chat.
    """
    opening = next(index for index in range(1, len(chat)) if chat[index]["role"] == "assistant")
    pieces: list[str] = []
    ranges: list[tuple[int, int]] = []
    for first in range(0, len(trained) - 1, _STRETCH):
        turns = trained[first : first + _STRETCH + 1]
        skipped = turns[0] - opening if first else 0
        stretch = chat[:opening] + chat[opening + skipped : turns[-1] + 1]
        try:
            (text, found), *others = turn_by_turn(stretch, [index - skipped for index in turns], turn)
        except BadRow:
            return None
        if others:
            return None
        seen, length = (found.pop(0)[1], ranges[-1][1]) if first else (0, 0)
        ranges += [(start - seen + length, end - seen + length) for start, end in found]
        pieces.append(text[seen:])
    prompt, answer = turn(chat[: trained[-1]], chat[trained[-1]])
    return (prompt + answer, ranges) if "".join(pieces) == prompt + answer and ranges[-1][0] == len(prompt) else None
