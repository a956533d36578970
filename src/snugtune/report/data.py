"""What a job would train on, token by token."""

from array import array
from functools import partial
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table
from rich.text import Text

from snugtune.data.cuts import joined
from snugtune.data.dataset import Data
from snugtune.data.example import Example, Span
from snugtune.data.labels import label_in_words
from snugtune.data.records import counted, listed
from snugtune.report.text import plain
from snugtune.spec.tasks import task_named

_EXAMPLES = 5
_BINS = 10
_SHOWN = 600  # characters of one run of trained or untrained text
_TRAINED = "bold green"


def describe(data: Data, tokenizer: Any, limit: int | None = None) -> dict[str, Any]:
    """Counts over every row of the job's data, held-out ones included; or over the first `limit`."""
    lengths = array("i")
    tokens = trained = cut = 0
    for measure in islice(data.measures(), limit):
        lengths.append(measure.longest)
        tokens, trained, cut = tokens + measure.total, trained + measure.trained, cut + measure.cut
    examples = [_example(example, data, tokenizer) for example in islice(data.whole, min(len(lengths), _EXAMPLES))]
    complete = data.train.rows is not None and len(lengths) == data.whole.rows
    partial = [] if complete else [f"These figures describe only the first {counted(len(lengths), 'row')}."]
    return {
        "task": data.task,
        "format": data.format.kind,
        "rows": len(lengths),
        "held_out": data.held_out.rows if data.held_out else 0,
        "complete": complete,
        "rows_cut": cut,
        "rows_dropped": data.rows_dropped,
        "sources": [count._asdict() for count in data.sources],
        "tokens": tokens,
        "trained_tokens": trained,
        "labels": list(data.labels),
        "multi_label": bool(data.job.multi_label),
        "values": data.tally.spread and dict(zip(("mean", "deviation"), data.tally.spread, strict=True)),
        "lengths": _spread(np.asarray(lengths)),
        "examples": examples,
        "notes": data.notes + partial,
    }


def _example(example: Example, data: Data, tokenizer: Any) -> dict[str, Any]:
    """`text` is the trunk and then each branch, so it holds every token once, as `tokens` counts them."""
    names = (
        ("chosen", "rejected")
        if data.job.task_spec.rows in ("pairs", "rated")
        else [f"turn {n + 1}" for n in range(len(example.branches))]
    )
    label = None if example.label is None else label_in_words(example.label, data.labels)
    if label is not None and data.job.task_spec.rows == "rated":
        names, label = ["answer"], "desirable" if example.label else "undesirable"
    pieces: list[dict[str, Any]] = [piece | {"branch": None} for piece in _pieces(example.trunk, None, tokenizer)]
    for name, branch in zip(names, example.branches, strict=False):
        pieces += [piece | {"branch": name} for piece in _pieces(branch, example.trunk, tokenizer)]
    return {
        "row": example.row,
        "file": example.file or data.sources[0].name,
        "text": "".join(piece["text"] for piece in pieces),
        "trained_text": "".join(piece["text"] for piece in pieces if piece["trained"]),
        "label": label,
        "tokens": len(example),
        "cut": example.cut,
        "pieces": pieces,
    }


def _pieces(span: Span, before: Span | None, tokenizer: Any) -> list[dict[str, Any]]:
    """Runs of trained and untrained text. Each is decoded after what precedes it, which decides its spaces."""
    whole = joined(before, span) if before else span
    tokens = whole.tokens.tolist()
    start = len(tokens) - len(span)

    def upto(end: int) -> str:
        # A character whose bytes lie on both sides of `end` goes to the later piece.
        text, done, decode = "", 0, partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        for first, stop, image, _ in (each for each in whole.images if each.stop <= end):
            text += (
                f"{decode(tokens[done:first])}[{image.name}, {image.width} x {image.height}, {stop - first:,} tokens]"
            )
            done = stop
        text += decode(tokens[done:end])
        return text.rstrip("\ufffd") if end < len(tokens) else text

    edges = [0, *(np.flatnonzero(np.diff(span.trained)) + 1).tolist(), len(span)]
    texts = [upto(start + edge) for edge in edges]
    return [
        {"text": text[len(earlier) :], "trained": bool(span.trained[edge])}
        for edge, (earlier, text) in zip(edges, pairwise(texts), strict=False)
    ]


def _spread(lengths: NDArray[np.int32]) -> dict[str, Any]:
    low, median, p95, high = (int(n) for n in np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf"))
    width = (high - low) // _BINS + 1
    histogram = [
        {"from": low + index * width, "to": min(low + (index + 1) * width - 1, high), "rows": int(rows)}
        for index, rows in enumerate(np.bincount((lengths - low) // width))
    ]
    return {"min": low, "median": median, "p95": p95, "max": high, "histogram": histogram}


def show(description: dict[str, Any], console: Console) -> None:
    for example in description["examples"]:
        file = f" of {example['file']}" * (len(description["sources"]) > 1)
        title = f"Row {example['row']}{file}, {counted(example['tokens'], 'token')}" + ", cut" * example["cut"]
        console.rule(plain(title), align="left", style="dim")
        for branch, pieces in groupby(example["pieces"], key=lambda piece: piece["branch"]):
            console.print(Text.assemble((f"{branch}: " if branch else "", "cyan"), *map(_highlighted, pieces)))
        if example["label"] is not None:
            console.print(Text.assemble(("label: ", "cyan"), _highlighted({"text": example["label"], "trained": True})))
    console.rule(style="dim")
    console.print(_summary(description))
    spread = description["lengths"]
    console.print(
        Text("Tokens a row: min {min:,}, median {median:,}, 95% within {p95:,}, max {max:,}".format(**spread))
    )
    table = Table.grid(padding=(0, 1))
    for justify in ("right", "right", "left"):
        table.add_column(justify=justify)
    most = max(bar["rows"] for bar in spread["histogram"])
    for bar in spread["histogram"]:
        blocks = ("#" if console.options.ascii_only else "█") * -(-40 * bar["rows"] // most)
        table.add_row(f"{bar['from']:,}-{bar['to']:,}", f"{bar['rows']:,}", Text(blocks, "cyan"))
    console.print(table)
    for note in description["notes"]:
        console.print(plain(note), style="yellow")


def _highlighted(piece: dict[str, Any]) -> Text:
    text = piece["text"]
    if len(text) > _SHOWN:
        text = f"{text[: _SHOWN // 2]} [... {len(text) - _SHOWN:,} more characters ...] {text[-_SHOWN // 2 :]}"
    # The brackets carry the meaning where there is no colour, as in a log.
    return Text.assemble("«", plain(text), "»", style=_TRAINED) if piece["trained"] else plain(text)


def _summary(description: dict[str, Any]) -> Text:
    text = Text(
        "{task}: {rows:,} rows ({rows_cut:,} cut, {rows_dropped:,} left out); {held_out:,} to evaluate on. "
        "{tokens:,} tokens".format(**description)
    )
    if description["labels"]:
        several = ", any number a row" * description["multi_label"]
        return text + plain(f"; {len(description['labels'])} labels{several}: {listed(description['labels'])}.")
    if description["values"]:
        return text + "; the values have a mean of {mean:.6g} and a deviation of {deviation:.4g}.".format(
            **description["values"]
        )
    if task_named(description["task"]).samples:
        return text + " of prompts; the answers are sampled in training."
    return Text.assemble(text, f", of which {description['trained_tokens']:,} are ", ("«trained»", _TRAINED), ".")
