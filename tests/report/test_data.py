import io
import json

from data.samples import opened, tokenizer
from rich.console import Console

from snugtune.report.data import describe, show


def shown(description):
    console = Console(file=io.StringIO(), width=200)
    show(json.loads(json.dumps(description)), console)
    return console.file.getvalue()


def test_counts_cover_every_row_held_out_or_not():
    data = opened(
        [{"text": "x" * n} for n in range(1, 41)] + [{"text": ""}],
        eval_fraction=0.25,
        max_length=39,
        skip_bad_rows=True,
        run_format=1,  # which cuts plain text
    )
    found, lengths = describe(data, tokenizer()), [min(n + 1, 39) for n in range(1, 41)]
    assert [found[key] for key in ("rows", "held_out", "rows_cut", "rows_dropped")] == [40, 10, 2, 1]
    assert (found["tokens"], found["trained_tokens"]) == (sum(lengths), sum(lengths) - 40)
    assert [example["text"] for example in found["examples"]] == ["x" * n + "</s>" for n in range(1, 6)]
    assert [found["lengths"][key] for key in ("min", "median", "p95", "max")] == [2, 21, 39, 39]
    bars = found["lengths"]["histogram"]
    assert [bar["rows"] for bar in bars] == [sum(bar["from"] <= n <= bar["to"] for n in lengths) for bar in bars]
    assert sum(bar["rows"] for bar in bars) == 40


def test_a_limit_and_a_stream_say_that_they_are_partial():
    stream = opened(iter(["a", "b"]), max_steps=1, max_length=8)
    for found in (describe(opened(["a", "b", "c"]), tokenizer(), limit=2), describe(stream, tokenizer())):
        assert (found["rows"], found["complete"]) == (2, False)
        assert "only the first 2 rows" in found["notes"][-1]


def test_a_pair_shows_its_prompt_once_and_both_answers():
    found = describe(opened([{"prompt": "q", "chosen": "é", "rejected": "b"}], "base"), tokenizer())
    assert found["examples"][0]["text"] == "User: q\n\nAssistant: é</s> b</s>"
    assert found["examples"][0]["trained_text"] == " é</s> b</s>"
    assert "Assistant:\nchosen: « é</s>»\nrejected: « b</s>»" in shown(found)


def test_a_character_split_by_the_first_token_stays_whole():
    assert describe(opened(["שלום"]), tokenizer())["examples"][0]["text"] == "שלום</s>"


def test_users_text_is_neither_markup_nor_a_terminal_escape():
    hostile = "[/bold][red]:smile:\x1b[2J"
    rows = [{"text": hostile, "label": hostile, hostile: 1}, {"text": "b", "label": "y"}]
    output = shown(describe(opened(rows), tokenizer()))
    assert "\x1b" not in output
    assert output.count(r"[/bold][red]:smile:\x1b[2J") >= 4
