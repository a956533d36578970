"""`chat`, and `predict` on what people hand it and into the files that they want."""

import csv
import datetime
import io
import json

import jobs
import openpyxl
import pytest
import torch
import transformers

import snugtune
from snugtune import InputError, cli
from snugtune.api.chatting import Chat

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "1 plus 2?"},
    {"role": "assistant", "content": "3"},
    {"role": "user", "content": "And 4?"},
]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
FEW = {"max_new_tokens": 6, "dtype": "float32"}


@pytest.fixture(scope="module")
def base(tiny_model):
    return snugtune.Run(tiny_model())


@pytest.fixture(scope="module")
def classifier(tiny_model, tmp_path_factory):
    return snugtune.train(**jobs.job("classify", tiny_model("bert"), tmp_path_factory.mktemp("run"), max_steps=1))


def stock_answer(folder, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    written = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True)


def test_a_base_model_answers_messages_in_every_form_as_transformers_does(base, tiny_model):
    expected = stock_answer(tiny_model(), TURNS)
    shared = [
        {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], "system"), "value": m["content"]} for m in TURNS
    ]
    for given in (TURNS, tuple(TURNS), {"messages": TURNS}, shared, [tuple(turn.values()) for turn in TURNS]):
        assert base.predict(given, **FEW)["text"] == expected
    assert base.predict(TURNS[1], **FEW)["text"] == stock_answer(tiny_model(), TURNS[1:2])
    with pytest.raises(InputError, match="A pair of texts"):
        base.predict([("Translate this.", "Bonjour")])
    both = base.predict([TURNS, TURNS[:2]], **FEW)
    assert [each["text"] for each in both] == [expected, stock_answer(tiny_model(), TURNS[:2])]


def test_chat_keeps_the_turns_until_it_is_reset(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("1 plus 2?\n\nAnd\\\n4?\n/reset\n1 plus 2?\n/exit\nunread\n"))
    options = ["--system", "Be brief.", "--max-new-tokens", "6", "--dtype", "float32", "--json"]
    assert cli.run(["chat", str(tiny_model()), *options]) == 0
    first, second, third = (each["text"] for each in json.loads(capsys.readouterr().out))
    assert first == third == stock_answer(tiny_model(), TURNS[:2])
    later = [{"role": "assistant", "content": first.strip()}, {"role": "user", "content": "And\n4?"}]
    assert second == stock_answer(tiny_model(), [*TURNS[:2], *later])


def test_a_call_waits_for_its_result_and_the_model_is_shown_both(base, tmp_path):
    calls = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><tool_call>{"name": "add"}</tool_call>'
    replies, seen = iter([f'One moment, {{"name": "Ann"}}. {calls}', "It is 3."]), []

    def predict(row, on_text):
        seen.append(row)
        assert "error" not in base.predict(row, **FEW)
        return {"text": next(replies), "ended": True}

    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    chat = Chat(predict, None, tmp_path / "tools.json")
    assert [call["function"]["arguments"] for call in chat.say("Add.")["tool_calls"]] == [{"a": 1}, {}]
    assert chat.waiting == ["add", "add"] and chat.say("3") is None and chat.say("0")["text"] == "It is 3."
    assert [message["role"] for message in seen[1]["messages"]] == ["user", "assistant", "tool", "tool"]
    assert seen[1]["messages"][1]["content"] == 'One moment, {"name": "Ann"}.' and seen[1]["tools"] == TOOLS
    assert not chat.waiting


def test_what_cannot_talk_is_refused(classifier, tiny_model, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="cannot chat"):
        classifier.chat()
    with pytest.raises(InputError, match="no classes yet"):
        snugtune.Run(tiny_model("bert")).predict("a")
    with pytest.raises(InputError, match="nothing to export"):
        snugtune.Run(tiny_model()).export(tmp_path / "out")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(InputError, match=r"There is no run at runs/tpyo\. Give"):
        snugtune.Run("runs/tpyo")


def test_every_class_has_the_probability_that_the_exported_pipeline_gives(classifier, tmp_path):
    classifier.export(tmp_path / "out", check=False)
    (tmp_path / "out/snugtune.json").unlink()  # It is now a stranger's classifier.
    expected = transformers.pipeline("text-classification", str(tmp_path / "out"), top_k=None)("12 plus 3?")[0]
    for run in (classifier, snugtune.Run(tmp_path / "out", dtype="float32")):
        found = run.predict("12 plus 3?")["probabilities"]
        assert found == pytest.approx({each["label"]: each["score"] for each in expected}, abs=1e-5)


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx", "jsonl"])
def test_a_file_of_predictions_has_the_inputs_columns_and_runs_no_formula(ending, classifier, tmp_path):
    rows = [["id", "Text", "predicted_label"], ["007", "=1+1", "-5"], ["@x", "", "é"], ["9", "two\nlines", "+a"]]
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    out = tmp_path / f"out.{ending}"
    assert cli.run(["predict", str(classifier.path), "--data", str(tmp_path / "in.csv"), "--out", str(out)]) == 0
    if ending == "xlsx":
        cells = list(openpyxl.load_workbook(out).active.iter_rows())
        assert not [cell for row in cells for cell in row if cell.data_type == "f"]
        found = [["" if cell.value is None else cell.value for cell in row] for row in cells]
    elif ending == "jsonl":
        lines = [json.loads(line) for line in out.read_text().splitlines()]
        found = [list(lines[0]), *(list(line.values()) for line in lines)]
    else:
        with out.open(encoding="utf-8-sig", newline="") as file:
            found = list(csv.reader(file, delimiter=",\t"[ending == "tsv"]))
        rows[1][1], rows[2][0], rows[3][2] = "'=1+1", "'@x", "'+a"
    assert [row[:3] for row in found] == rows
    assert found[1][found[0].index("predicted_label_new")] == classifier.predict("=1+1")["label"]
    assert {"probability_1", "probability_4", "probability_7"} < set(found[0])


def test_a_sheets_values_and_its_repeated_and_unnamed_columns_all_come_back(classifier, tmp_path):
    book, row = openpyxl.Workbook(), ["a", 1234.5678, 0.12345, datetime.datetime(2024, 2, 29), True, "stray"]
    book.active.append(["text", "note", "note", "when", "paid"])
    book.active.append(row)
    book.active["B2"].number_format, book.active["C2"].number_format = "#,##0.00", "0%"
    book.save(tmp_path / "in.xlsx")
    classifier.write_predictions(tmp_path / "in.xlsx", tmp_path / "out.xlsx")
    header, found = (list(each[:6]) for each in openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)
    assert header == ["text", "note", "note_2", "when", "paid", "Unnamed: 5"] and found == row
    with pytest.raises(InputError, match='Row 2: the "note" cell has over 32,767'):
        classifier.write_predictions([{"text": "a"}, {"text": "b", "note": "x" * 40_000}], tmp_path / "long.xlsx")


def test_a_base_model_is_not_left_to_write_the_users_turn():
    chat, shown = Chat(lambda row, on_text: {"text": "Paris.\n\nUser: And", "ended": False}, None, None, True), []
    assert chat.say("The capital?", shown.append) == {"text": "Paris.", "ended": True, "tool_calls": []}
    assert shown == ["Paris."]


def test_predictions_replace_no_file_unasked_and_never_their_input(classifier, tmp_path):
    given, out = jobs.write(tmp_path / "in.jsonl", [{"text": "a"}]), tmp_path / "out.csv"
    out.write_text("mine")
    with pytest.raises(InputError, match="is there already"):
        classifier.write_predictions(given, out)
    for named in (given, str(tmp_path), str(tmp_path / "*.jsonl")):
        with pytest.raises(InputError, match="among the files to predict on"):
            classifier.write_predictions(named, given, overwrite=True)
    with pytest.raises(InputError, match="row 2"):
        classifier.write_predictions([{"text": "a"}, {"text": {"b": 1}}], out, overwrite=True)
    assert out.read_text() == "mine" and len(list(tmp_path.iterdir())) == 2
    assert classifier.write_predictions(given, out, overwrite=True) == 1


def test_before_and_after_shows_a_chats_earlier_turns(tiny_model, tmp_path):
    rows = [{"messages": [*TURNS, {"role": "assistant", "content": str(n)}]} for n in range(8)]
    snugtune.train(**jobs.job("sft", tiny_model(), tmp_path, data=rows, max_steps=1))
    shown = json.loads((tmp_path / "comparison.json").read_text())["rows"][0]["prompt"]
    assert shown == "User: 1 plus 2?\n\nAssistant: 3\n\nUser: And 4?"
