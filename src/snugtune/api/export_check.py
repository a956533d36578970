"""An export against its run, from messages to loss.

The run's side is snugtune's. The export's side is transformers', which is given the written folder and the messages.
The task's loss is only the scale on which the two sides' logits are compared.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from jinja2 import TemplateError
from torch import Tensor

from snugtune.api.trained import Trained
from snugtune.data.chats import Chat, Message, is_trained
from snugtune.data.cuts import joined, span, untrained
from snugtune.data.encode import flat, whole_chats
from snugtune.data.example import Span
from snugtune.data.files.sources import open_sources
from snugtune.data.reading.columns import Columns
from snugtune.data.reading.reader import reader_for
from snugtune.data.records import BadRow
from snugtune.data.rows import Row
from snugtune.data.scan import reading_for
from snugtune.data.templates.options import Options
from snugtune.data.templates.template import Template, Tools
from snugtune.data.text_pairs import BETWEEN, PairEncoder
from snugtune.data.tokens import tokens_of
from snugtune.model.blueprint import Blueprint
from snugtune.model.published import GENERATION, is_path_note, stop_tokens
from snugtune.model.streamed import Streamed, streamed_folder, streamed_run
from snugtune.objectives.classify import classify_loss, flags_of, label_set_loss
from snugtune.objectives.regress import regress_loss
from snugtune.objectives.reward import reward_loss
from snugtune.objectives.sft import sft_loss
from snugtune.spec.entries import Entry, entries
from snugtune.spec.errors import InputError, SnugtuneError, first_line
from snugtune.spec.tasks import SFT

ROWS, LENGTH, POSITIONS = 4, 128, 192  # of the check: its rows, their tokens, and the tokens whose logits it makes
_READ, _LONGEST = 100, 100_000  # rows that are looked through for those, and the characters that one may have
TOLERANCE, NOISE = 0.01, 0.02  # a share of the loss; and what rounding alone can move a small loss by on so few rows
# The mean gap between single losses, in which errors cannot cancel: in float32, and with weights rounded to 16 bits.
EXACT_GAP, ROUNDED_GAP = 1e-3, 0.15
# Settings that may differ without making it another model. Tokens and labels are compared where they are used.
_FREE = {"_name_or_path", "architectures", "dtype", "pad_token_id", "transformers_version", "vocab_size"}
# Model-written rows, for where the run's own cannot be read.
_SPARE = (
    ("Why does bread rise?", "Yeast feeds on sugars in the dough and gives off gas, which the gluten traps."),
    ("My parcel has not arrived yet.", "I am sorry about the wait. Send me the order number and I will trace it."),
    ("What is 12 times 7, less 4?", "12 times 7 is 84, and 84 less 4 is 80. The answer is 80."),
    ("Write a line about the sea.", "The tide came in at dusk and smoothed every footprint from the sand."),
)
_ARGUMENTS = {"town": "Tromsø", "days": [1, 2]}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": _ARGUMENTS}}
_TOOL = {"name": "weather", "description": "Today's weather.", "parameters": {"type": "object", "properties": {}}}
_TOOL_CHAT: Chat = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is it raining in Oslo?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "dry", "tool_call_id": "call00001", "name": "weather"},
    {"role": "assistant", "content": "No.", "reasoning_content": "It is dry."},
]


class _Differs(Exception):
    """How the export is not the run."""


@dataclass(frozen=True)
class _Sample:
    """One sequence as the run has it, and what a user of transformers would give for it."""

    ours: Span
    text: str  # all of it; or, after `messages`, their answer
    messages: Chat | None = None
    tools: Tools = None
    label: Any = None
    options: Options = None
    second: str | None = None  # of two texts to classify

    def theirs(self, tokenizer: Any) -> list[int]:
        if self.messages is None:
            return tokenizer(self.text, self.second, verbose=False)["input_ids"]
        options = {"tools": self.tools, "add_generation_prompt": bool(self.text), "tokenize": False}
        text = tokenizer.apply_chat_template(self.messages, **options, **self.options or {}) + self.text
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def from_openai(self) -> "_Sample":
        """With the arguments of its tool calls as OpenAI's clients send them: a compact string of JSON."""
        return replace(self, messages=[_as_openai(message) for message in self.messages or ()])


def _as_openai(message: Message) -> Message:
    def written(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], separators=(",", ":"))}

    calls = [call | {"function": written(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


class ExportCheck:
    """Compares an export's tokens, config, weights and losses with its run's, before the export is kept."""

    def __init__(
        self, trained: Trained, blueprint: Blueprint, template: Template | None, end_tokens: tuple[int, ...]
    ) -> None:
        self._trained, self._blueprint, self._template, self._ends = trained, blueprint, template, end_tokens
        task = trained.job.task_spec
        self._task = task if blueprint.classifier else SFT
        self._read_as = task if task.rows == "rated" else self._task  # SFT refuses an undesirable answer.
        self._tokens = tokens_of(trained.tokenizer)
        self._samples = self._own_samples() or [s for row in self._spare_rows() for s in self._samples_of(row)]
        # These are compared as tokens only. Later rows may have new tokens and tool calls that the first ones lack.
        self._probes = [self._text(" ".join(trained.job.add_tokens) or "a", "")]
        if template and template.adapts:
            tools = [{"type": "function", "function": _TOOL}]
            with suppress(BadRow):
                self._probes += [self._turn(template, _TOOL_CHAT[:3], tools), self._whole(template, _TOOL_CHAT, tools)]
                self._probes.append(self._probes[-1].from_openai())

    def check(self, folder: Path, dtype: str) -> dict[str, float]:
        try:
            return self._compared(folder, dtype)
        except _Differs as difference:
            raise SnugtuneError(
                f"The merged model is not the run, so nothing was exported: {difference}.\n"
                "Pass --no-check to keep it as it is."
            ) from None

    def _compared(self, folder: Path, dtype: str) -> dict[str, float]:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            theirs = [sample.theirs(tokenizer) for sample in self._samples + self._probes]
            export = streamed_folder(folder, self._blueprint.classifier)
        except (OSError, ValueError, TypeError, LookupError, TemplateError, InputError) as error:
            raise _Differs(f"transformers cannot use it ({first_line(error)})") from None
        ours = [sample.ours.tokens.tolist() for sample in self._samples + self._probes]
        for sample, one, other in zip(self._samples + self._probes, ours, theirs, strict=True):
            if one != other:
                at = next(n for n in count() if one[n : n + 1] != other[n : n + 1])
                wanted, found = self._trained.tokenizer.decode(one[at:][:12]), tokenizer.decode(other[at:][:12])
                maker = "tokenizer" if sample.messages is None else "chat template or tokenizer"
                raise _Differs(f"its {maker} gives {found!r} where the run has {wanted!r}")
        del tokenizer
        run = streamed_run(self._blueprint)
        _compare_settings(run.model.config.to_dict(), export.model.config.to_dict())
        if self._task.rows == "answers":
            self._compare_stops(folder, export)
        try:
            losses = self._losses(run, ours), self._losses(export, theirs)
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:  # Each family fails in its own way.
            raise SnugtuneError(
                f"The merged model could not be checked, so nothing was exported ({first_line(error)}).\n"
                "Pass --no-check to keep it unchecked."
            ) from error
        return _compare_losses(*losses, dtype)

    def _compare_stops(self, folder: Path, export: Streamed) -> None:
        settings = transformers.GenerationConfig.from_model_config(export.model.config)
        if (folder / GENERATION).is_file():
            settings = transformers.GenerationConfig.from_pretrained(folder)
        turns = [int(s.ours.tokens[-1]) for s in self._samples + self._probes if s.messages and s.text]
        for token in sorted({*self._ends, *turns} - set(stop_tokens(settings.eos_token_id))):
            raise _Differs(f"it does not stop on {self._trained.tokenizer.decode([token])!r}, which ends an answer")

    def _losses(self, model: Streamed, tokens: list[list[int]]) -> Tensor:
        """Of each row, pair or trained token, from the last LENGTH tokens of each sequence."""
        length = min(LENGTH, self._trained.context)
        sequences = [torch.tensor(each[-length:]) for each in tokens[: len(self._samples)]]
        if self._task.rows == "labels":
            return self._label_losses(model.logits(sequences), [sample.label for sample in self._samples])
        if self._task.head == "score":
            chosen, rejected = model.logits(sequences).view(-1, 2).unbind(1)
            return reward_loss(chosen - rejected)
        found = [
            (row, at, sequences[row][at + 1].item())
            for row, sample in enumerate(self._samples)
            for at in np.flatnonzero(sample.ours.trained[-length:][1:]).tolist()
        ]
        rows, positions, targets = torch.tensor(found[:: -(-len(found) // POSITIONS)]).unbind(1)
        parts = zip(model.logits(sequences, (rows, positions)).split(16), targets.split(16), strict=True)
        return sft_loss(torch.cat([logits.log_softmax(-1).gather(1, own[:, None])[:, 0] for logits, own in parts]))

    def _label_losses(self, logits: Tensor, labels: list[Any]) -> Tensor:
        """logits: (rows, outputs). Returns (rows,)."""
        if self._task.head == "value":
            return regress_loss(logits[:, 0], torch.tensor(labels)) / self._blueprint.spread.deviation**2
        if self._trained.job.multi_label:
            return label_set_loss(logits, torch.from_numpy(flags_of(labels, logits.shape[1])))
        return classify_loss(logits, torch.tensor(labels))

    def _label_of(self, row: Row) -> Any:
        """A spare row has none of its own, and any will do."""
        classes, spread = self._trained.classes, self._blueprint.spread
        if row.label is not None:
            return classes.index(row) if classes else row.label
        if not classes:
            return spread.mean + row.number % 2 * spread.deviation
        return (0,) * (row.number % 2) if classes.several else row.number % 2

    def _own_samples(self) -> list[_Sample]:
        """Of the first rows of the run's data file, if that is still there and can be read."""
        rows: list[list[_Sample]] = []
        with suppress(InputError):
            for row in self._own_rows():
                with suppress(BadRow):
                    rows += filter(None, [self._samples_of(row)])
                if len(rows) == ROWS:
                    break
        return [sample for samples in rows for sample in samples]

    def _own_rows(self) -> Iterator[Row]:
        job = self._trained.job
        own = [] if job.task_spec.samples else entries(job, "eval_data") or entries(job, "data")
        if not own or not os.path.lexists(own[0].source):
            return
        source = open_sources([Entry(own[0].source)], reading_for(job, for_eval=job.eval_data is not None))[0]
        head = list(islice(source.read(), _READ))
        if any(isinstance(cells, dict) for *_, cells in head):
            columns = Columns(source.name, head, job, True, self._trained.processor.obstacle)
            reader = reader_for(columns, self._read_as, [])
            for _, number, cells in head:
                with suppress(BadRow):
                    if isinstance(cells, dict) and not (row := reader.read(number, cells)).images:
                        yield row  # The tower is carried over as it is, so text shows whatever an export could change.

    def _spare_rows(self) -> Iterator[Row]:
        for number, (prompt, answer) in enumerate(_SPARE):
            if self._task.rows == "labels":
                yield Row(number, None, (prompt,))
            else:
                yield Row(number, prompt, (answer, "I cannot say.")[: 1 + (self._task.head == "score")])

    def _samples_of(self, row: Row) -> list[_Sample]:
        """Nothing for token ids, or for a special token's text, which transformers would take for that token."""
        parts, template = [row.prompt, *row.answers], self._template
        if any(isinstance(part, Span) for part in parts) or len(str([parts, row.tools])) > _LONGEST:
            return []
        if self._tokens.literal([parts, row.tools]) != [parts, row.tools]:
            return []
        if self._task.rows == "labels" and isinstance(row.prompt, str):
            samples = [self._pair(row.prompt, flat(row.answers[0]))]
        elif not template or not (row.prompt or row.chats()):
            samples = [self._text(flat(row.prompt), flat(answer)) for answer in row.answers]
        elif self._task.rows == "labels":
            samples = [self._whole(template, chat, row.tools, row.options) for chat in whole_chats(row)]
        else:
            samples = [self._turn(template, chat, row.tools, row.options) for chat in whole_chats(row)]
        if self._task.rows == "labels":
            return [replace(sample, label=self._label_of(row)) for sample in samples]
        return samples if self._task.head == "score" or samples[0].ours.trained.any() else []

    def _text(self, prompt: str, answer: str) -> _Sample:
        tokens, text = self._tokens, prompt + answer
        (middle,) = tokens.spans([(text, [(len(prompt), len(text))])])
        return _Sample(untrained(joined(span(tokens.opening), middle, span(tokens.closing)), 1), text)

    def _pair(self, first: str, second: str) -> _Sample:
        pairs = PairEncoder(self._trained.tokenizer, self._blueprint.encoder)
        ours = pairs.encode(first, second, sys.maxsize).tokens
        return _Sample(ours, first, second=second) if pairs.has_form else _Sample(ours, first + BETWEEN + second)

    def _whole(self, template: Template, chat: Chat, tools: Tools, options: Options = None) -> _Sample:
        (ours,) = self._tokens.spans([(template.render(*template.adapted(chat, tools), options=options), [])])
        return _Sample(ours, "", chat, tools, options=options)

    def _turn(self, template: Template, chat: Chat, tools: Tools, options: Options = None) -> _Sample:
        """The chat up to its last trained turn."""
        last = max(index for index, message in enumerate(chat) if is_trained(message))
        text, ranges = template.answers(*template.adapted(chat[: last + 1], tools), options)[-1]
        (ours,) = self._tokens.spans([(text, ranges)])
        start, options = ranges[-1][0], template.options_for(chat[last], options)
        if text[:start] != template.render(*template.adapted(chat[:last], tools), True, options):
            raise BadRow("its reasoning takes the place of a block that the generation prompt closes")
        return _Sample(ours, text[start:], chat[:last], tools, options=options)


def _compare_settings(run: dict[str, Any], export: dict[str, Any]) -> None:
    """A few short rows would not show a setting that acts on long ones, such as a window or RoPE's scaling."""
    for name in sorted((run.keys() | export.keys()) - _FREE):
        ours, theirs = run.get(name), export.get(name)
        if name.endswith("_config") and isinstance(ours, dict) and isinstance(theirs, dict):
            _compare_settings(ours, theirs)
        elif ours != theirs and not is_path_note(name, ours):
            raise _Differs(f"its {name} is {theirs}, and the run's is {ours}")


def _compare_losses(run: Tensor, export: Tensor, dtype: str) -> dict[str, float]:
    ours, theirs, gap = run.mean().item(), export.mean().item(), (run - export).abs().mean().item()
    if dtype == "float32":
        close = gap <= EXACT_GAP
    else:
        close = abs(theirs - ours) <= max(TOLERANCE * ours, NOISE) and gap <= max(ROUNDED_GAP, 2 * TOLERANCE * ours)
    if not close:
        advice = ". Try --dtype float32, which rounds nothing" * (dtype != "float32")
        raise _Differs(
            f"its loss on a few rows is {theirs:.4f} and the run's is {ours:.4f}, with single losses {gap:.4f} apart"
            f"{advice}"
        )
    return {"run_loss": ours, "merged_loss": theirs}
