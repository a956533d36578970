import json
import math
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
from snugtune.data.example import Example
from snugtune.ops.device import Device
from snugtune.rollout.judge import Judge, RewardRun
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
        judge = Judge(RewardRun.open(f"{judges[task].path}{suffix}", torch.float32).checked(), Device("cpu"), plan)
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
