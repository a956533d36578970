"""A checked row as an Example: the tokens that each task trains on."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from snugtune.data import cuts
from snugtune.data.chats import Chat, as_chat, as_json, is_trained, last_question
from snugtune.data.cuts import Limits, joined, span, untrained
from snugtune.data.example import Example, Span
from snugtune.data.format import PromptFormat, dialogue_format, template_of
from snugtune.data.images.image import Image
from snugtune.data.images.marks import keys_in, with_tags
from snugtune.data.images.placing import Placer
from snugtune.data.images.processor import Processor
from snugtune.data.records import MAX_ROW_BYTES, BadRow, TooLarge
from snugtune.data.rows import Part, Row
from snugtune.data.templates.everything import all_trained, flagged_ranges, whole_texts
from snugtune.data.templates.template import Template, Tools
from snugtune.data.templates.templated import Templated, any_header
from snugtune.data.templates.traits import Tally, check_options, traits_of
from snugtune.data.text_pairs import BETWEEN, PairEncoder
from snugtune.data.tokens import Marked, tokens_of
from snugtune.spec.errors import InputError
from snugtune.spec.tasks import Task

Encoded = tuple[Span, tuple[Span, ...], bool]  # trunk, branches, whether anything was cut
Piece = tuple[Span, tuple[Span, ...]]  # a prompt and its answers


class RowEncoder:
    """Tokenises Rows for one task, marks the trained tokens, and cuts them to the limits."""

    def __init__(
        self, tokenizer: Any, task: Task, format: PromptFormat, limits: Limits, encoder: bool,
        processor: Processor | None = None,
    ) -> None:  # fmt: skip
        self.placer = Placer(processor or Processor(None), tokenizer)
        self.tokenizer, self.task, self.format, self.limits, self.is_encoder = tokenizer, task, format, limits, encoder
        self.tokens = tokens_of(tokenizer)
        self.tally = Tally()
        # For each shape of chat that the template has accepted: its bytes beyond the usual, and its number of texts.
        self._sound: dict[tuple[str, ...], tuple[int, int]] = {}
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._closing = self.tokens.closing if encoder or task.rows == "labels" else end
        # Stands in where a sequence would be empty, or two answers would have no token before them.
        self._start = [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if t is not None][:1]
        self._opening = self.tokens.opening or (self._start if task.head == "score" else [])

    @cached_property
    def template(self) -> Template:
        return template_of(self.tokenizer, self.format)

    @cached_property
    def _templated(self) -> Templated | None:
        if self.tokenizer.chat_template:
            with suppress(InputError, BadRow):  # Plain text needs no template that works.
                return Templated(self.template, self.tokenizer)
        return None

    def _tagged_text(self, row: Row) -> str | None:
        """The row as one text, if it is strings that have brackets, and so may be templated."""
        first = row.answers[0] if row.prompt is None else row.prompt
        if not isinstance(first, str) or ("<" not in first and "[" not in first):
            return None
        if self.is_encoder or self.format.run_format == 1 or (self.task.rows == "labels" and row.prompt):
            return None
        return first + flat(row.answers[0]) if row.prompt and row.answers else first

    def templated(self, row: Row) -> Templated | None:
        """What reads the row, if its text already holds the model's chat template."""
        text = self._tagged_text(row)
        return self._templated if text and self._templated and self._templated.holds(text) else None

    @cached_property
    def _pairs(self) -> PairEncoder:
        return PairEncoder(self.tokenizer, self.is_encoder)

    def _is_pair(self, row: Row) -> bool:
        return self.task.rows == "labels" and isinstance(row.prompt, str) and bool(row.answers)

    def _is_chat(self, row: Row) -> bool:
        if self.is_encoder or self._is_pair(row):
            return False
        if isinstance(row.prompt, str):
            return self.format.kind != "text"
        return isinstance(row.prompt, list)

    def is_plain_text(self, row: Row) -> bool:
        """Whether the row is one text, all of which is trained as it stands."""
        whole = self.task.rows == "answers" and row.prompt is None
        return whole and isinstance(row.answers[0], str) and not self.templated(row)

    def settle(self, has_chats: bool, has_prompts: bool, for_training: bool) -> list[str]:
        """Fixes the format once the rows have been checked. Returns notes on how they are written."""
        tally, kind = self.tally, self.format.kind
        # Prompts that are continued as they stand must not gain a template because others have one.
        templated = tally.templated and (not self.task.samples or tally.templated == tally.rows)
        if (has_chats or templated) and not self.is_encoder and kind == "text":
            kind = dialogue_format(self.tokenizer).kind
        elif not has_chats and not templated and not has_prompts:
            kind = "text"
        self.format = replace(self.format, kind=kind)
        if kind == "text" or self.format.run_format == 1:
            return []
        notes = tally.notes(self.template, for_training)
        if for_training and tally.wants_thinking(self.template):
            self.template = self.template.thinking()
            vars(self).pop("_templated", None)
        return notes

    def rewrites(self, row: Row) -> bool:
        return self._is_chat(row) and self.template.rewrites

    def repeats(self, row: Row) -> bool:
        """Whether its turns may each become a sequence, with the earlier ones written again."""
        return self.task.rows == "answers" and sum(map(len, row.chats())) > 2 and self.rewrites(row)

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
        self.tally.rows += 1
        if self._tagged_text(row) and self._check_tagged(row):
            extra += sum(self.template.overhead)
        elif self._is_chat(row):
            fixed, each = self.template.overhead
            extra = fixed + each * (len(messages) or 3)
            shape = tuple(["tool" if "tool_calls" in message else message["role"] for message in messages])
            # Reasoning counts too, so that the template knows from the start whether it has to adapt any row.
            traits = self._traits(row, messages)
            shape += traits
            # A template can make anything of tools. Other chats it refuses for the order of their roles alone.
            unique = row.tools or "tool" in shape
            if unique or (found := self._sound.get(shape)) is None:
                texts = self._texts(row, keep=bool(unique))
                added = max(_bytes(text) for text, _ in texts) - prompt - max(sizes, default=0)
                found = added if unique else max(added, 0) * bool(traits), len(texts)
                if not unique and len(self._sound) < 10_000:
                    self._sound[shape] = found
            extra, sequences = extra + found[0], found[1]
            if self.repeats(row):
                sequences = sum(map(is_trained, messages))
        longest = prompt + max(sizes, default=0) + extra
        if row.images:
            longest += self._check_images(row, longest)
        total = 1 + (min(longest, self.limits.length) - 1) * sequences
        if len(sizes) == 2:
            total = min(total, longest + min(sizes) + max(extra, 1))
        return longest, min(total, 2**31 - 1)

    def _check_images(self, row: Row, text: int) -> int:
        """Returns the tokens that they add to at most `text` others."""
        chat, tools = self._chats(row, 0)[0]
        images = self._images(row, 0)
        text_of_row = "" if self.format.kind == "plain" else self.template.render(chat, tools)
        if text_of_row.count(self.placer.placeholder) != len(images):
            fix = "Use the model's instruct version, or give that as --chat-template; remove the images"
            raise BadRow(f"the chat template does not write {self.placer.placeholder} once for each image", fix)
        added = self.placer.length(images) + 1  # It may get a start token too.
        if text + added > self.limits.prompt:
            self.encode(row)  # It refuses a row whose images leave no room.
        self.placer.tally.note(images)
        return added

    def _images(self, row: Row, dropped: int) -> list[Image]:
        """In their order. Both answers of a pair have the same."""
        return [row.images[key] for key in keys_in(self._chats(row, dropped)[0][0])] if row.images else []

    def _check_tagged(self, row: Row) -> bool:
        """Whether the row is in the model's template. It is refused if it is in another."""
        text = self._tagged_text(row) or ""
        if not self.templated(row):
            as_it_stands = self.task.rows == "labels" or (self.format.train_on == "everything" and row.prompt is None)
            if not as_it_stands and (header := any_header(text, len(flat(row.prompt)))):
                fix = (
                    "Give it as messages; or, if this model has its start and end tokens, name it with --chat-template"
                )
                fix += ". To take it as plain text, give --train-on everything" * (row.prompt is None)
                raise BadRow(f"it is written in a chat template that is not this model's ({header})", fix)
            return False
        if row.options or any(tool["function"].get("name", "") not in text for tool in row.tools or ()):
            what = "template options" if row.options else "tools"
            raise BadRow(f"it is already templated, so its {what} cannot be added", "Give it as messages")
        self._texts(row)
        self.tally.templated += 1
        return True

    def _traits(self, row: Row, messages: Chat) -> tuple[str, ...]:
        """What, besides its roles, decides how the template writes the row. Most rows have nothing of the kind."""
        traits: tuple[str, ...] = ()
        if messages:
            unusual = any(len(message) > 2 or "think>" in message["content"] for message in messages)
        else:
            unusual = any(isinstance(answer, str) and "think>" in answer for answer in row.answers)
        if unusual:
            traits = traits_of(whole_chats(row), self.template, self.task)
            if "unclosed" in traits and self.task.rows == "answers" and self.format.run_format > 1:
                raise BadRow("an answer opens <think> and never closes it", "Close it with </think>")
            self.tally.traits.update(traits)
        if row.options:
            check_options(row.options, self.template)
            traits += (as_json(row.options),)
        return traits

    def encode(self, row: Row, label: Any = None) -> Example:
        if self._is_pair(row):
            texts = flat(row.prompt), flat(row.answers[0])
            tokens, second, cut = self._pairs.encode(*texts, self.limits.length)
            return Example(tokens, (), label, row.number, cut, BETWEEN.join(texts), second=second)
        if self.templated(row) or self._is_chat(row):
            trunk, branches, cut = self._chat(row)
        else:
            trunk, branches, cut = self._text(row)
            if self._trains_everything and row.prompt is not None:
                trunk = span(trunk.tokens.tolist(), True)
        if (self.task.rows == "answers" or self.task.head == "score") and len(branches) == 1:
            trunk, branches = joined(trunk, *branches), ()
        trains = self.task.rows == "answers" and row.answers and not branches
        query = row.prompt if isinstance(row.prompt, str) else last_question(next(filter(None, row.chats()), []))
        trunk = untrained(trunk, 1 if trains else None)
        messages = row.prompt if isinstance(row.prompt, list) and not row.answers else None
        if row.images:
            query = with_tags(query)
            messages = messages and [each | {"content": with_tags(each["content"])} for each in messages]
        return Example(trunk, branches, label, row.number, cut, query, messages, row.columns or {})

    @property
    def _trains_everything(self) -> bool:
        return self.task.rows == "answers" and self.format.train_on == "everything"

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
        kept = len(closing) if self.is_encoder or self.task.rows == "labels" else 0
        if len(sequences) == 1 and not len(sequences[0]):
            return span(self._start), (), False
        if row.answers and not row.prompt and len(sequences) == 1:
            whole = sequences[0]
            if ids and self.task.rows == "answers" and not whole.trained[:2].any():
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

    def _texts(self, row: Row, dropped: int = 0, keep: bool = False) -> list[Marked]:
        if templated := self.templated(row):
            return [templated.shortened(text, dropped) for text in self._as_written(row, templated)]
        chats, options = self._chats(row, dropped), self.tokens.literal(row.options)
        if not row.answers or self.task.rows == "labels":
            return [(self.template.render(*chats[0], not row.answers, options), [])]
        if self.task.rows == "answers":
            return self.template.answers(*chats[0], options, keep)
        return [self.template.answers(*chat, options, keep)[-1] for chat in chats]

    def _as_written(self, row: Row, templated: Templated) -> list[Marked]:
        prompt, *answers = map(flat, (row.prompt, *row.answers))
        if not answers:
            return [(templated.prompt(prompt), [])]
        if self.task.rows == "labels":
            return [(templated.started(answers[0]), [])]
        last = self.format.train_on == "last" or (self.task.rows != "answers" and not prompt)
        return [templated.marked(prompt, answer, last, keep_end=self._trains_everything) for answer in answers]

    def _pieces(self, row: Row, dropped: int = 0) -> list[Piece]:
        """One piece, except for a chat whose earlier turns the template rewrites."""
        texts = self._texts(row, dropped)
        if self._trains_everything and row.answers:
            return self._whole(row, dropped, texts)
        sequences = self._spans(texts, self._images(row, dropped))
        if not row.answers or self.task.rows == "labels":
            return [(sequences[0], ())]
        if len(row.answers) == 2 or (self.task.rows == "rated" and row.prompt):
            return [cuts.forked(sequences)]
        return [(prompt, (answer,)) for prompt, answer in map(cuts.last_answer, sequences)]

    def _spans(self, texts: list[Marked], images: Sequence[Image] = ()) -> list[Span]:
        if images:
            return [self.placer.span(text, images, lambda whole: self._spans([whole])[0]) for text in texts]
        return self.tokens.spans(texts, keep_prompts=self.format.run_format > 1)

    def _whole(self, row: Row, dropped: int, texts: list[Marked]) -> list[Piece]:
        """The pieces for `train_on: everything`."""
        flagged: list[tuple[int, int]] = []
        if not self.templated(row):
            given = *self._chats(row, dropped)[0], self.tokens.literal(row.options)
            texts = whole_texts(self.template, texts, *given)
            # The prompt's answers come first, and have weight 0 only because they are in the prompt.
            answer = row.answers[0]
            if count := isinstance(answer, list) and sum("weight" in message for message in answer):
                flagged = flagged_ranges(self.template, texts[-1][0], *given)[-count:]
        *earlier, last, left_out = self._spans([*texts, (texts[-1][0], flagged)], self._images(row, dropped))
        pieces = [*map(cuts.last_answer, earlier), all_trained(last, left_out)]
        return [(prompt, (rest,)) for prompt, rest in pieces]

    def _exchanges(self, row: Row) -> int:
        """How many could be dropped from the row's start."""
        if templated := self.templated(row):
            return min(map(templated.exchanges, self._as_written(row, templated)))
        chat = whole_chats(row)[0]
        answers = [index for index, message in enumerate(chat) if is_trained(message)] or [len(chat)]
        end = answers[0 if len(row.answers) == 2 else -1]
        if row.images:  # The exchange with the newest image stays, or the answers would be about nothing.
            end = max((index + 1 for index, message in enumerate(chat[:end]) if keys_in([message])), default=end)
        return len(_questions(chat[:end])[1:])

    def _frame(self, row: Row, dropped: int) -> tuple[int, int]:
        if templated := self.templated(row):
            return templated.frame(self._texts(row, dropped)[0][0])
        return self.template.frame(*self._chats(row, dropped)[0], self.tokens.literal(row.options))

    def _chat(self, row: Row) -> Encoded:
        def fit(pieces: list[Piece]) -> bool:
            return all(cuts.fits(*piece, self.limits) for piece in pieces)

        pieces = self._pieces(row)
        cut = not fit(pieces)
        if cut:
            # Whole exchanges go first, oldest first, so that what is left is still a well-formed chat.
            dropped = bisect_left(range(self._exchanges(row)), True, key=lambda n: n > 0 and fit(self._pieces(row, n)))
            frame = self._frame(row, dropped)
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
