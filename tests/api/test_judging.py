"""Whether a model got better: metrics on its answers, its base beside it, and runs compared."""

import json
import subprocess
import sys

import jobs
import pytest
import torch
import transformers
from peft import PeftModel

import snugtune
from snugtune import InputError, cli

WORDS = ("yes", "no")
ROWS = [{"prompt": f"{'ab'[n % 2] * 3} {n}", "answer": WORDS[n % 2]} for n in range(40)]


def job(model, out, **fields):
    learning = {"data": ROWS, "max_steps": 40, "batch_size": 8, "learning_rate": 2e-2, "train_embeddings": True}
    return jobs.job("sft", model, out, **learning | {"eval_fraction": 0.2} | fields)


def evaluations(run, name):
    return [line[f"eval_{name}"] for line in run.metrics if "eval_loss" in line]


@pytest.fixture(scope="module")
def learned(tiny_model, tmp_path_factory):
    return snugtune.train(**job(tiny_model(), tmp_path_factory.mktemp("runs") / "a", metric="exact", keep_best=True))


def test_the_metric_is_what_transformers_own_greedy_answers_score(learned, tiny_model):
    rows = [*ROWS[:6], {"prompt": "aaa 2", "answer": "a wrong answer"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(learned.path / "model")
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.float32)
    model, right = PeftModel.from_pretrained(base, learned.path / "model"), 0
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        ends = list(json.loads((learned.path / "model/snugtune.json").read_text())["end_tokens"])
        written = model.generate(ids, max_new_tokens=20, do_sample=False, eos_token_id=ends)[0, ids.shape[1] :]
        right += tokenizer.decode(written, skip_special_tokens=True).strip() == row["answer"]
    found = learned.evaluate(rows)
    assert 0 < right < len(rows) and found["exact"] == pytest.approx(right / len(rows))
    assert found["base"]["exact"] == 0 and found["base"]["loss"] > found["loss"]


def test_the_base_has_the_figures_that_the_run_began_with_and_that_it_has_alone(learned, tiny_model):
    assert learned.evaluate()["base"]["loss"] == pytest.approx(evaluations(learned, "loss")[0], rel=1e-5)
    alone = snugtune.Run(tiny_model()).evaluate(ROWS[:4], metric="contains", max_new_tokens=4, dtype="float32")
    assert alone["loss"] == pytest.approx(learned.evaluate(ROWS[:4])["base"]["loss"], rel=1e-5)
    assert "base" not in alone and "contains" in alone and "base" not in learned.evaluate(base=False)


def test_keep_best_goes_by_the_metric_and_then_by_the_loss(learned):
    lines = [line for line in learned.metrics if "eval_loss" in line]
    best = max(lines, key=lambda line: (line["eval_exact"], -line["eval_loss"]))
    assert lines[0]["eval_exact"] == 0 < best["eval_exact"] == learned.summary["eval_exact"]
    assert learned.summary["final_step"] == best["step"]


def test_early_stopping_ends_with_the_best_weights_and_says_so(tiny_model, tmp_path, capsys):
    scores = iter([0.1, 0.5, 0.2, 0.3, 0.9])

    def scripted(answer, expected):
        return next(scores)

    fields = {"metric": scripted, "early_stopping": 2, "eval_every": 2, "max_new_tokens": 2}
    run = snugtune.train(**job(tiny_model(), tmp_path, eval_fraction=None, eval_data=ROWS[:1], **fields))
    assert evaluations(run, "scripted") == [0.1, 0.5, 0.2, 0.3]
    assert (run.summary["steps"], run.summary["final_step"]) == (6, 2)
    said = capsys.readouterr().err
    assert "Kept the weights of update 2" in said and "2 evaluations brought no gain" in said
    assert run.evaluate(base=False)["loss"] == pytest.approx(evaluations(run, "loss")[1], rel=1e-5)
    assert "is run only when you give it" in capsys.readouterr().err


def test_a_metric_changes_nothing_that_is_learned(tiny_model, tmp_path):
    for name, metric in (("with", "contains"), ("without", None)):
        snugtune.train(**jobs.job("dpo", tiny_model(), tmp_path / name, metric=metric, max_new_tokens=3, max_steps=2))
    assert jobs.outcome(tmp_path / "with")[1] == jobs.outcome(tmp_path / "without")[1]
    assert snugtune.Run(tmp_path / "with").evaluate()["base"].keys() == {"contains", "cut_fraction"}


@pytest.mark.exhaustive
def test_two_processes_score_as_one_does_with_a_function_of_the_calling_program(tiny_model, tmp_path):
    fields = {"metric": lambda answer, expected, prompt: len(answer) + len(prompt), "max_steps": 2, "max_new_tokens": 4}
    one, two = (snugtune.train(**job(tiny_model(), tmp_path / str(n), gpus=n, **fields)) for n in (1, 2))
    assert evaluations(one, "metric") == evaluations(two, "metric")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"metric": "json"}, r"needs answers in JSON, and that of row \d+ is not"),
        ({"metric": "exakt"}, "give exact, contains, json or file.py:function"),
        ({"metric": "exact", "eval_fraction": 0}, "metric needs held-out rows"),
        ({"early_stopping": 1, "eval_fraction": 0}, "early_stopping needs held-out rows"),
        ({"metric": "exact", "data": [{"text": f"plain {n}"} for n in range(9)]}, "is plain text"),
        ({"metric": "exact", "task": "classify", "data": jobs.rows("classify")}, "classify has none"),
        ({"balance_classes": True}, "balance_classes is for classify"),
    ],
)
def test_what_cannot_be_judged_is_refused_before_the_run_begins(fields, said, tiny_model, tmp_path):
    with pytest.raises(InputError, match=said):
        snugtune.train(**job(tiny_model(), tmp_path / "run") | fields)
    assert not (tmp_path / "run").exists()


def test_a_file_with_a_metrics_name_is_not_taken_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "json").mkdir()
    (tmp_path / "job.yaml").write_text("model: m\nmetric: json\n")
    assert snugtune.Job.read(tmp_path / "job.yaml").record()["metric"] == "json"


def test_few_uneven_rows_get_more_epochs_and_balanced_classes(tiny_model, tmp_path, capsys):
    def planned(counts, **fields):
        rows = [{"text": f"{label} {n}", "label": label} for label, count in counts.items() for n in range(count)]
        job = snugtune.plan(model=tiny_model("bert"), data=rows, **fields).planning.blueprint.job
        return job.balance_classes, job.epochs

    assert planned({"a": 300, "b": 9}) == (True, 8)
    assert planned({"a": 300, "b": 9}, epochs=1, balance_classes=False) == (False, 1)
    assert planned({"a": 1500, "b": 1400}) == (False, 1)


def test_compare_shows_what_differs_and_draws_every_run(learned, tiny_model, tmp_path, capsys):
    other = snugtune.train(**job(tiny_model(), tmp_path / "<b>", learning_rate=1e-5, max_steps=2))
    page = tmp_path / "page.html"
    assert cli.run(["compare", str(learned.path), str(other.path), "--json", "--out", str(page)]) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert second["differs"] == {"max_steps": 2, "learning_rate": 1e-5, "metric": None, "keep_best": False}
    assert [first["eval_loss"], second["eval_loss"]] == [run.summary["eval_loss"] for run in (learned, other)]
    assert not any("same rows" in note for note in first["notes"])
    html = page.read_text()
    assert "&lt;b&gt;" in html and "<b>" not in html and str(tmp_path) not in html and 'class="run1 n1' in html

    page.write_text("mine")
    with pytest.raises(InputError, match="so it stays"):
        snugtune.compare(learned, other, page=page)
    assert page.read_text() == "mine"
    reseeded = snugtune.train(**job(learned.path, tmp_path / "c", seed=1, max_steps=1, train_on="everything"))
    assert "It has seen rows that are held out now" in capsys.readouterr().err
    said = " ".join(str(snugtune.compare([learned, reseeded.path])).split())
    assert "may not have been scored on the same rows" in said and "differ in train_on" in said


def test_compare_does_not_wait_for_torch(learned):
    code = "import sys, snugtune; print(snugtune.compare(sys.argv[1])); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, learned.path], check=True)
