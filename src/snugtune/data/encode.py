"""A checked row as an Example: the tokens that each task trains on."""

from bisect import bisect_left
from functools import cached_property
from typing import Any

import numpy as np

from snugtune.data import cuts
from snugtune.data.chats import Chat, as_chat, as_json, is_trained, last_question
from snugtune.data.cuts import Limits, joined, span, untrained
from snugtune.data.example import Example, Span
from snugtune.data.format import PromptFormat, template_of
from snugtune.data.records import MAX_ROW_BYTES, BadRow, TooLarge
from snugtune.data.rows import Part, Row
from snugtune.data.template import Template, Tools, thoughts
from snugtune.data.tokens import Marked, tokens_of
from snugtune.spec.job import Task

Encoded = tuple[Span, tuple[Span, ...], bool]  # trunk, branches, whether anything was cut
Piece = tuple[Span, tuple[Span, ...]]  # a prompt and its answers


class RowEncoder:
    def __init__(self, tokenizer: Any, task: Task, format: PromptFormat, limits: Limits, encoder: bool) -> None:
        self.tokenizer, self.task, self.format, self.limits, self.is_encoder = tokenizer, task, format, limits, encoder
        self.tokens = tokens_of(tokenizer)
        self._sound: set[tuple[str, ...]] = set()  # orders of roles that the template has accepted
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._closing = self.tokens.closing if encoder or task == "classify" else end
        # Stands in where a sequence would be empty, or two answers would have no token before them.
        self._start = [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if t is not None][:1]
        self._opening = self.tokens.opening or (self._start if task == "reward" else [])

    @cached_property
    def template(self) -> Template:
        return template_of(self.tokenizer, self.format)

    def _is_chat(self, row: Row) -> bool:
        if self.is_encoder:
            return False
        if isinstance(row.prompt, str):
            return self.format.kind != "text"
        return isinstance(row.prompt, list)

    def is_plain_text(self, row: Row) -> bool:
        """Whether the row is one text, all of which is trained as it stands."""
        return self.task == "sft" and row.prompt is None and isinstance(row.answers[0], str)

    def rewrites(self, row: Row) -> bool:
        return self._is_chat(row) and self.template.rewrites

    def repeats(self, row: Row) -> bool:
        """Whether its turns may each become a sequence, with the earlier ones written again."""
        return self.task == "sft" and sum(map(len, row.chats())) > 2 and self.rewrites(row)

    def check(self, row: Row) -> tuple[int, int]:
        """Refuses what `encode` would. Returns bounds on the tokens of its longest sequence, and of all of it.

        No tokenizer makes more than a token of a byte, so bytes bound a row without the cost of tokenising it.
        """
        try:
            prompt, sizes = _bytes(row.prompt), [_bytes(answer) for answer in row.answers]
        except UnicodeEncodeError:
            raise BadRow("it holds half of a surrogate pair, which is not text", "Remove that character") from None
        if prompt + sum(sizes) > MAX_ROW_BYTES:
            raise TooLarge
        messages = [message for chat in row.chats() for message in chat]
        extra, sequences = len(self._opening) + len(self._closing) + 3 + 16 * len(messages), len(sizes) or 1
        if self._is_chat(row):
            fixed, each = self.template.overhead
            extra = fixed + each * (len(messages) or 3)
            shape = tuple(["tool" if "tool_calls" in message else message["role"] for message in messages])
            # Reasoning counts too, so that the template knows from the start whether it has to adapt any row.
            shape += tuple(thoughts(messages or [{"content": answer} for answer in row.answers]))
            # A template can make anything of tools. Other chats it refuses for the order of their roles alone.
            if row.tools or "tool" in shape:
                extra += max(_bytes(text) for text, _ in self._texts(row)) - prompt - max(sizes, default=0)
            elif shape not in self._sound:
                self._texts(row)
                if len(self._sound) < 10_000:
                    self._sound.add(shape)
            if self.repeats(row):
                sequences = sum(map(is_trained, messages))
        longest = prompt + max(sizes, default=0) + extra
        total = 1 + (min(longest, self.limits.length) - 1) * sequences
        if len(sizes) == 2:
            total = min(total, longest + min(sizes) + max(extra, 1))
        return longest, min(total, 2**31 - 1)

    def encode(self, row: Row, label: int | None = None) -> Example:
        trunk, branches, cut = self._chat(row) if self._is_chat(row) else self._text(row)
        if self.task in ("sft", "reward") and len(branches) == 1:
            trunk, branches = joined(trunk, *branches), ()
        trains = self.task == "sft" and row.answers and not branches
        query = row.prompt if isinstance(row.prompt, str) else last_question(next(filter(None, row.chats()), []))
        trunk = untrained(trunk, 1 if trains else None)
        messages = row.prompt if isinstance(row.prompt, list) and not row.answers else None
        return Example(trunk, branches, label, row.number, cut, query, messages, row.columns or {})

    def _text(self, row: Row) -> Encoded:
        """Text as it stands, and token ids as they stand."""
        ids = isinstance((row.prompt, *row.answers)[-1], Span)
        opening, closing = ([], []) if ids else (self._opening, self._closing)
        if ids:
            start = untrained(row.prompt) if isinstance(row.prompt, Span) else span([])
            sequences = [joined(start, answer) for answer in row.answers if isinstance(answer, Span)] or [start]
        else:
            prompt, *answers = (self.tokens.literal(flat(part)) for part in (row.prompt, *row.answers))
            if self.is_encoder and prompt:
                prompt += "\n\n" if not prompt[-1].isspace() else ""
            texts = [(prompt + answer, [(len(prompt), len(prompt + answer))]) for answer in answers] or [(prompt, [])]
            end = span(closing if answers else [], True)
            sequences = [joined(span(opening), tokens, end) for tokens in self.tokens.spans(texts)]
        kept = len(closing) if self.is_encoder or self.task == "classify" else 0
        if len(sequences) == 1 and not len(sequences[0]):
            return span(self._start), (), False
        if row.answers and not row.prompt and len(sequences) == 1:
            whole = sequences[0]
            if ids and self.task == "sft" and not whole.trained[:2].any():
                return self._fitted(*cuts.forked([whole]), frame=(1, 0))
            return cuts.clipped(whole, self.limits.length, kept), (), len(whole) > self.limits.length
        if not row.answers:
            return self._fitted(sequences[0], (), (len(opening), 0))
        if not row.prompt:
            shared = cuts.shared_length(sequences)
            sequences = [untrained(sequence, shared) for sequence in sequences]
        trunk, branches = cuts.forked(sequences)
        return self._fitted(trunk if len(trunk) else span(self._start), branches, (len(opening), 0), kept)

    def _fitted(self, prompt: Span, answers: tuple[Span, ...], frame: tuple[int, int], closing: int = 0) -> Encoded:
        if cuts.fits(prompt, answers, self.limits):
            return prompt, answers, False
        return *cuts.fitted(prompt, answers, self.limits, frame, closing), True

    def _chats(self, row: Row, dropped: int) -> list[tuple[Chat, Tools]]:
        """Each answer's whole chat less the `dropped` oldest exchanges, as the template can take it."""
        chats = whole_chats(row)
        if dropped:
            questions = _questions(chats[0])
            chats = [chat[: questions[0]] + chat[questions[dropped] :] for chat in chats]
        return [self.template.adapted(chat, row.tools) for chat in chats]

    def _texts(self, row: Row, dropped: int = 0) -> list[Marked]:
        chats = self._chats(row, dropped)
        if not row.answers or self.task == "classify":
            return [(self.template.render(*chats[0], generate=not row.answers), [])]
        if self.task == "sft":
            return self.template.answers(*chats[0])
        return [self.template.answers(*chat)[-1] for chat in chats]

    def _pieces(self, row: Row, dropped: int = 0) -> list[Piece]:
        """One piece, except for a chat whose earlier turns the template rewrites."""
        sequences = self.tokens.spans(self._texts(row, dropped))
        if not row.answers or self.task == "classify":
            return [(sequences[0], ())]
        if len(row.answers) == 2:
            return [cuts.forked(sequences)]
        return [(prompt, (answer,)) for prompt, answer in map(cuts.last_answer, sequences)]

    def _chat(self, row: Row) -> Encoded:
        def fit(pieces: list[Piece]) -> bool:
            return all(cuts.fits(*piece, self.limits) for piece in pieces)

        pieces = self._pieces(row)
        cut = not fit(pieces)
        if cut:
            # Whole exchanges go first, oldest first, so that what is left is still a well-formed chat.
            chat = whole_chats(row)[0]
            answers = [index for index, message in enumerate(chat) if is_trained(message)] or [len(chat)]
            most = len(_questions(chat[: answers[0 if len(row.answers) == 2 else -1]])[1:])
            dropped = bisect_left(range(most), True, key=lambda n: n > 0 and fit(self._pieces(row, n)))
            frame = self.template.frame(*self._chats(row, dropped)[0])
            pieces = [self._fitted(*piece, frame)[:2] for piece in (self._pieces(row, dropped) if dropped else pieces)]
        if len(pieces) == 1:
            return *pieces[0], cut
        sequences = [joined(prompt, *answers) for prompt, answers in pieces]
        if self.limits.total:
            newest = int(np.searchsorted(np.cumsum([len(s) for s in reversed(sequences)]), self.limits.total, "right"))
            sequences, cut = sequences[-newest:], cut or newest < len(sequences)
        trunk, branches = cuts.forked(sequences)
        return (trunk, branches, cut) if len(trunk) else (sequences[-1], (), True)


def whole_chats(row: Any) -> list[Chat]:
    prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in as_chat(row.prompt, "user")]
    return [prompt + as_chat(answer, "assistant") for answer in row.answers] or [prompt]


def _questions(chat: Chat) -> list[int]:
    return [index for index, message in enumerate(chat) if message["role"] == "user"]


def _bytes(part: Part | None) -> int:
    if isinstance(part, str):
        return len(part) if part.isascii() else len(part.encode())
    if isinstance(part, list):
        return _bytes("".join([m["content"] if len(m) == 2 else as_json(m) for m in part]))
    return len(part) if part else 0


def flat(part: Any) -> str:
    """A chat as an encoder reads it."""
    if not isinstance(part, list):
        return part or ""
    calls = [" ".join(as_json(call["function"]) for call in message.get("tool_calls", ())) for message in part]
    return "\n\n".join(f"{m['role'].capitalize()}: {m['content']}{call}" for m, call in zip(part, calls, strict=True))
