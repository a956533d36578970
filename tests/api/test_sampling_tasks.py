import json
import math
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import jobs
import pytest
import tiny
import torch
import transformers
from peft import PeftModel

import snugtune
from snugtune import cli
from snugtune.data.example import Example
from snugtune.engine import loop
from snugtune.ops.device import Device
from snugtune.rollout.reward_model import RewardModel, RewardRun
from snugtune.spec.errors import InputError, TrainingStopped
from snugtune.spec.plan import Plan

EXAMPLES = Path(__file__).parents[2] / "examples"
FIGURES = {"reward", "kl", "entropy", "clip_fraction", "answer_length", "cut_fraction", "loss", "grad_norm"}


def letters(query, response):
    return sum(letter.isascii() and letter.isalpha() for letter in response) / 5


def samples(run):
    return [json.loads(line) for line in (run.path / "samples.jsonl").read_text().split("\n")[:-1]]


@pytest.mark.parametrize(("task", "tune"), [("ppo", "lora"), ("grpo", "lora"), ("ppo", "full")])
def test_the_reward_rises(task, tune, tiny_model, tmp_path):
    fields = {"reward": letters, "batch_size": 16 if task == "ppo" else 4, "group_size": 8, "max_steps": 12}
    fields |= {"tune": tune, "eval_fraction": 0.25, "data": jobs.rows(task, 100), "eval_every": 0}
    run = snugtune.train(**jobs.job(task, tiny_model(), tmp_path / "run", **fields, learning_rate=0.01))
    before, *updates, after = run.metrics
    assert after["eval_reward"] > before["eval_reward"] + 0.1
    assert all(line.keys() >= FIGURES for line in updates)
    assert updates[0]["kl"] == pytest.approx(0, abs=1e-8) and updates[-1]["kl"] > 0.01
    assert all(
        line["reward"] == letters("", line["response"]) and "plus" not in line["response"] for line in samples(run)
    )
    assert {line["step"] for line in samples(run)} == set(range(13))


@pytest.mark.parametrize(("task", "fault"), [("ppo", lambda: math.nan), ("grpo", lambda: 1 / 0)])
def test_a_failing_reward_names_the_row_and_the_saved_run_resumes_exactly(task, fault, tiny_model, tmp_path):
    calls, broken = count(), True

    def grade(query, response):
        return fault() if next(calls) >= (12 if task == "ppo" else 32) and broken else jobs.vowels(query, response)

    job = jobs.job(task, tiny_model(), tmp_path / "run", reward=grade, max_steps=4, eval_fraction=0, beta=0.1)
    with pytest.raises(TrainingStopped, match=r"The reward grade, row \d+: it"):
        snugtune.train(**job)
    assert [path.name[-1] for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["2"]
    with pytest.raises(InputError, match="reward=grade"):
        snugtune.train(tmp_path / "run" / "job.yaml", data=job["data"])
    broken = False
    resumed, whole = snugtune.train(**job), snugtune.train(**job | {"out": tmp_path / "whole"})
    assert jobs.outcome(resumed.path) == jobs.outcome(whole.path)
    assert samples(resumed) == samples(whole)


@pytest.fixture(scope="module")
def judges(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("judges")
    models = {"reward": tiny_model(), "classify": tiny_model("bert")}
    fields = {"max_steps": 2, "eval_fraction": 0, "tune": "full"}
    return {task: snugtune.train(**jobs.job(task, model, folder / task, **fields)) for task, model in models.items()}


@pytest.mark.parametrize("plan", [Plan(), Plan(tokens=20, host_reward=True)])
def test_a_run_scores_as_the_stock_model_does(judges, plan):
    row, responses = Example(None, query="2 plus 2?"), ["It is 4.", "", '[{"role": 1']
    for task, suffix in (("reward", ""), ("classify", ":4")):
        folder = judges[task].path / "model"
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        judge = RewardModel(
            RewardRun.open(f"{judges[task].path}{suffix}", torch.float32).checked(), Device("cpu"), plan
        )
        for response, score in zip(responses, judge.scores([row] * 3, responses), strict=True):
            chat = [{"role": "user", "content": row.query}, {"role": "assistant", "content": response}]
            text = response if suffix else tokenizer.apply_chat_template(chat, tokenize=False).removesuffix("\n")
            logits = model(input_ids=torch.tensor([tokenizer(text).input_ids])).logits[0]
            assert score == pytest.approx((logits.softmax(0)[1] if suffix else logits[0]).item(), abs=1e-4)


def test_a_run_as_the_reward_is_planned_and_trained_with(judges, tiny_model, tmp_path):
    job = jobs.job("grpo", tiny_model(), tmp_path / "run", reward=judges["reward"].path, max_steps=2)
    planned = snugtune.plan(**job, gpu="t4")
    assert planned.parts["reward model"] == sum(
        weight.nbytes for weight in tiny.network(tiny_model(), "reward", tune="full").tensors()
    )
    hosted = planned.planning.search.estimator(replace(planned.estimate.plan, host_reward=True))
    assert hosted.parts["reward model"] < planned.parts["reward model"] / 10 and hosted.host > planned.host_bytes
    assert all(line["reward_std"] > 0 for line in snugtune.train(**job).metrics if "loss" in line)
    with pytest.raises(InputError, match=r"which label .* 1, 4, 7"):
        snugtune.train(**job | {"reward": judges["classify"].path})


REWARD_FILE = """
def has_digit(prompts, completions, answer, log_extra, **kwargs):
    log_extra("asked", [chat[-1]["content"] for chat in prompts])
    return [None if right % 2 else len(turns[0]["content"]) for turns, right in zip(completions, answer)]

def progress(completion_ids, trainer_state, **kwargs):
    return [trainer_state.global_step / trainer_state.max_steps] * len(completion_ids)
"""


def chats(count):
    system = {"role": "system", "content": "Give one digit."}
    return [{"prompt": [system, {"role": "user", "content": f"{n} plus 1?"}], "answer": n + 1} for n in range(count)]


@pytest.mark.parametrize("task", ["ppo", "grpo"])
def test_several_rewards_from_the_command_line(task, judges, tiny_model, tmp_path, capsys):
    (tmp_path / "reward.py").write_text(REWARD_FILE)
    judge, out = shutil.copytree(judges["reward"].path, tmp_path / "<b>"), tmp_path / "run"
    rewards = [f"{tmp_path}/reward.py:{name}" for name in ("has_digit", "progress", "has_digit")] + [str(judge)]
    weights = {"has_digit": 2, "progress": 1, "has_digit_2": -0.5, "<b>": 3}
    fields = {"data": jobs.write(tmp_path / "rows.jsonl", chats(12)), "eval_fraction": 0.5, "max_steps": 2}
    fields = jobs.job(task, tiny_model(), out, **fields, reward_weights="2,1,-0.5,3", report_to="tensorboard")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in fields.items() if name != "reward"]
    assert cli.run(["train", *flags, *(f"--reward={reward}" for reward in rewards)]) == 0
    run = snugtune.Run(out)
    for line in samples(run):
        total = sum(weight * (line["rewards"][name] or 0) for name, weight in weights.items())
        assert line["reward"] == pytest.approx(total) and line["logged"] == {"asked": line["query"]}
    assert None in [line["rewards"]["has_digit"] for line in samples(run)]
    assert [line["rewards/progress"] for line in run.metrics if "loss" in line] == [0, 0.5]
    last, page = run.metrics[-1], (out / "report.html").read_text()
    events = b"".join(file.read_bytes() for file in out.glob("tensorboard/*"))
    for name in weights:
        assert f"eval_rewards/{name}" in last and f"eval_rewards/{name}".encode() in events
        assert f"Reward: {name}".replace("<b>", "&lt;b&gt;") in page
    assert "progress 1.0000" in capsys.readouterr().err
    if task == "ppo":
        return
    again = {f"eval_{name}": value for name, value in run.evaluate(base=False).items() if name != "rows"}
    assert again | {"step": 2} == pytest.approx(last)
    assert run.evaluate(reward=rewards[1])["reward"] == 1  # The run's weights are not another reward's.
    with pytest.raises(InputError, match="is an input of this run"):
        snugtune.train(out / "job.yaml", out=judge, overwrite=True)
    shutil.rmtree(judge)
    shutil.copytree(judges["classify"].path, judge)
    record = json.loads((judge / "model" / "snugtune.json").read_text())
    (judge / "model" / "snugtune.json").write_text(json.dumps(record | {"labels": ["a", "b"]}))
    with pytest.raises(InputError, match="<b>, which has changed since"):
        run.evaluate()


def test_several_reward_runs_are_all_planned_for(judges, tiny_model, tmp_path):
    def planned(*rewards, **fields):
        return snugtune.plan(**jobs.job("grpo", tiny_model(), tmp_path, reward=list(rewards), **fields), gpu="t4")

    first, second = judges["reward"].path, f"{judges['classify'].path}:4"
    both = planned(first, letters, second)
    alone = [planned(each).parts["reward model"] for each in (first, second)]
    assert both.parts["reward model"] == sum(alone)
    with pytest.raises(InputError, match="has 1 weight, but the job has 2"):
        planned(first, second, reward_weights=[1])


def test_evaluations_leave_out_unscored_answers_and_a_run_with_none_scored_stops(
    tiny_model, tmp_path, monkeypatch, capsys
):
    def grade(completions, answer, trainer_state):
        return [right if right in scored and trainer_state.global_step else None for right in answer]

    monkeypatch.setattr(loop, "EVALUATION_ROWS", 3)
    scored, data = (1, 2, 4), {"data": chats(5), "eval_data": chats(7), "eval_fraction": None}
    job = jobs.job("grpo", tiny_model(), tmp_path / "run", reward=grade, max_steps=2, keep_best=True, **data)
    first, *_, evaluation = snugtune.train(**job).metrics
    assert "reward" not in first and first["unscored_fraction"] == 1
    assert [evaluation["eval_reward"], -evaluation["eval_loss"]] == pytest.approx([7 / 3] * 2)
    assert evaluation["eval_unscored_fraction"] == pytest.approx(4 / 7)
    said = capsys.readouterr().err
    assert "Update 0, held out: every reward returned None" in said and "not scored as 0" in said
    scored = ()
    with pytest.raises(TrainingStopped, match="None for every answer so far"):
        snugtune.train(**job, overwrite=True)


def test_user_a_from_a_stream_on_top_of_a_4_bit_run(tiny_model, tmp_path):
    sft = snugtune.train(**jobs.job("sft", tiny_model(), tmp_path / "sft", quantize="nf4", eval_fraction=0))
    endless = ({"query": f"Tell me about {number}."} for number in count())
    small = {"max_prompt_length": 48, "max_new_tokens": 6, "max_steps": 2, "eval_fraction": 0.004, "dtype": "float32"}
    run = snugtune.train(
        EXAMPLES / "user-a-ppo.yaml", model=sft.path, data=endless, reward=letters, out=tmp_path / "ppo", **small
    )
    updates = [line for line in run.metrics if "kl" in line]
    assert updates[0]["kl"] == pytest.approx(0, abs=1e-8) and updates[1]["kl"] > 1e-8  # the reference is the SFT run
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    assert PeftModel.from_pretrained(base, run.path / "model").peft_config["default"].r == 32  # both, side by side


def test_the_arithmetic_example(tiny_model, tmp_path, capsys):
    from snugtune.rollout.rewards import function_of

    small = {"max_steps": 1, "max_new_tokens": 1, "eval_fraction": 0, "batch_size": 2, "top_k": 1}
    run = snugtune.train(EXAMPLES / "grpo-arithmetic.yaml", model=tiny_model(), out=tmp_path, **small)
    assert run.metrics[0]["grad_norm"] == 0 and "never varied" in capsys.readouterr().err
    exact = function_of(f"{EXAMPLES}/arithmetic.py:exact")
    assert exact(["12", "3 + 9 = 12.", "12, or 13", "112", "", "12.5"], [12] * 6) == [1, 1, 0, 0, 0, 0]


@pytest.mark.real_card
def test_ppo_stays_under_its_budget_on_the_card(tiny_model, tmp_path):
    wide = tiny_model(hidden_size=1024, intermediate_size=4096, num_hidden_layers=8, max_position_embeddings=8192)
    rows = [{"prompt": f"{number} " + "x" * 1900} for number in range(64)]
    fields = {"data": rows, "batch_size": 32, "max_new_tokens": 512, "max_steps": 2, "dtype": "auto", "memory": "2GiB"}
    summary = snugtune.train(**jobs.job("ppo", wide, tmp_path, quantize="nf4", eval_fraction=0, **fields)).summary
    assert summary["measured_peak_bytes"] <= 2 * 2**30 and summary["settings"]["sequences"] < 32
    assert summary["retries"] == 0
