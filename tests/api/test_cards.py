"""Whole runs on simulated cards, beside the CPU's."""

import gc
import json
import random
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import cards
import jobs
import numpy as np
import pytest
import simcard
import tiny
import torch
from safetensors.torch import load_file, save_file

import snugtune
from snugtune import cli
from snugtune.api import checking, comparison
from snugtune.api.loading import Ladder, device_for
from snugtune.data.cuts import joined
from snugtune.engine import hardware
from snugtune.engine.learner import Learner
from snugtune.engine.rehearsal import Rehearsal
from snugtune.model.captured import Captured
from snugtune.ops.device import Cuda
from snugtune.planner.estimate import CARD_WORKSPACE, HOST_PROCESS
from snugtune.spec.cards import CARDS
from snugtune.spec.errors import TrainingStopped
from snugtune.spec.kernels import OPERATIONS
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import MiB

pytestmark = pytest.mark.simulated
TASKS = ("sft", "classify", "reward", "dpo", "ppo", "grpo")
GRAPHS = Plan(256, kernels=True, captured=True)


def odd_letters(query, response):
    return sum(ord(letter) % 5 for letter in response) / 5


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """The check runs in this process, which saves starting one for each job. tests/tuning has the child's tests."""
    monkeypatch.setattr("sys.executable", "/absent")
    monkeypatch.setattr(comparison, "NEW_TOKENS", 3)


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(**cards.SMALL)


@pytest.fixture(scope="module")
def on_the_cpu(model, tmp_path_factory):
    return cache(lambda task, **more: cards.train_on_the_cpu(task, model, tmp_path_factory.mktemp(task), **more))


@pytest.mark.parametrize(
    ("task", "card"),
    [
        *product(TASKS, ["t4", "h100"]),
        *product(["sft", "grpo"], ["rtx4090"]),
        *(pytest.param(task, "rtx4090", marks=pytest.mark.exhaustive) for task in ("classify", "reward", "dpo", "ppo")),
        *(pytest.param(task, "t4", marks=pytest.mark.exhaustive) for task in ("labels", "regress")),
        *(pytest.param(task, "h100", marks=pytest.mark.exhaustive) for task in ("kto", "orpo", "simpo")),
    ],
)
def test_every_task_has_the_cpus_losses_on_its_tuned_path(task, card, simulate, model, on_the_cpu, tmp_path):
    # At a high temperature, rounding all but never changes which token is drawn.
    sampling = {"temperature": 10, "max_new_tokens": 3, "reward": odd_letters}
    fields = {"eval_fraction": 0.2} | (sampling if task in ("ppo", "grpo") else {})
    expected = on_the_cpu(task, **fields)
    simulate(card)
    run = cards.train(task, model, tmp_path, **fields)
    assert cards.losses(run) == pytest.approx(cards.losses(expected), rel=0.02, abs=0.02)
    assert cards.apart(run, expected) < (0.1 if card == "t4" else 0.35)
    summary, matmuls = run.summary, {"attention", "lora_gate", "lora_up"}
    assert summary["fallbacks"] == [] and summary["settings"]["dtype"] == ("float16" if card == "t4" else "bfloat16")
    assert {"norm", "rotary"} <= set(summary["kernels"])
    assert matmuls & set(summary["kernels"]) == (set() if card == "t4" else matmuls)
    assert {"norms.norm", "norms.rotate_backward", "gates.gate"} <= {name for name, _ in simcard.launches}


@pytest.mark.parametrize("card", ["mi300x", "unknown", "v100"])
def test_other_cards_just_work(card, simulate, model, on_the_cpu, tmp_path):
    simulate(card)
    run = cards.train("sft", model, tmp_path)
    assert cards.losses(run) == pytest.approx(cards.losses(on_the_cpu("sft")), rel=0.01)
    abilities, kernels = hardware.this_card().abilities, run.summary["kernels"]
    assert not run.summary["fallbacks"] and not (abilities.cudnn_attention or abilities.warpgroup_matmul)
    assert abilities.fp8 == ("row_attention" in kernels) == (card == "unknown")
    assert ("norm" in kernels) == (card != "v100")


def test_a_t4_replays_graphs_with_dropout_and_no_kernel_that_multiplies(simulate, model, on_the_cpu, tmp_path):
    simulate("t4")
    run = cards.train("dpo", model, tmp_path / "graphs", GRAPHS)
    assert run.summary["settings"]["captured"] and simcard.counts["replays"] and not run.summary["fallbacks"]
    assert cards.apart(run, on_the_cpu("dpo")) < 0.1
    rows = jobs.rows("sft", 1)
    same = cards.train(
        "sft", model, tmp_path / "dropout", GRAPHS, data=rows, lora_dropout=0.5, max_steps=3, learning_rate=0
    )
    assert same.summary["settings"]["captured"] and len({line["grad_norm"] for line in same.metrics}) == 3
    assert not {name for name, _ in simcard.launches} & {"lora.lora_up", "lora.lora_down", "attention.forward"}
    assert not simcard.counts["sdpa: math"]


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_adapters_draw_the_same_dropout_under_every_plan_and_kernel(task, model):
    opening = tiny.span(np.random.default_rng(1), 20, False)  # which a pass holds once, for however many rows it has
    rows = [replace(row, trunk=joined(opening, row.trunk)) for row in tiny.rows(task, (12, 31, 5))]

    def gradient(plan, rate=0.3):
        learner = tiny.learner(model, task, plan, tiny.card(), dtype="float16", lora_dropout=rate)
        return tiny.gradient(learner, rows)[1]

    expected = gradient(Plan(tokens=1))
    for plan in (GRAPHS, Plan(64, recomputed=1, tile=24, kernels=True)):
        tiny.assert_same(gradient(plan), expected, 0.02)
    with pytest.raises(AssertionError):
        tiny.assert_same(gradient(Plan(), 0.0), expected, 0.2)


def test_plain_runs_no_fast_path_and_a_run_may_resume_with_it(model, on_the_cpu, tmp_path):
    fields = {"eval_fraction": 0.2, "quantize": "fp8", "schedule": "constant"}
    run = cards.train("sft", model, tmp_path, plain=True, **fields)
    run.predict("1 plus 2?", max_new_tokens=4, plain=True)
    assert not any(simcard.counts[name] for name in ("triton", "captures", "flash_varlen", "_scaled_mm", "compile"))
    assert not (run.summary["kernels"] or run.summary["settings"]["kernels"] or run.summary["fallbacks"])
    assert cards.losses(run) == pytest.approx(cards.losses(on_the_cpu("sft", **fields)), rel=0.01)
    assert "norm" in cards.train("sft", model, tmp_path, max_steps=3, **fields).summary["kernels"]


def test_the_run_keeps_the_graphs_of_its_hard_pass(model, tmp_path, monkeypatch):
    made, start, gradient, seen = [], Captured.__init__, Learner.gradient, []
    monkeypatch.setattr(Captured, "__init__", lambda *given: made.append(given[0]) or start(*given))
    monkeypatch.setattr(Learner, "gradient", lambda *given: seen.append(given[0].network._captured) or gradient(*given))
    cards.train("sft", model, tmp_path, GRAPHS, eval_fraction=0.2)
    assert seen[0] is made[-1] and len(made) == 2  # the check's, and the hard pass's


def test_a_finished_run_leaves_nothing_on_the_card(model, tmp_path):
    before = simcard.memory.used
    gc.disable()
    try:
        cards.train("sft", model, tmp_path, eval_fraction=0.2).evaluate(jobs.rows("sft", 2))
    finally:
        gc.enable()
    assert simcard.memory.used - before < 2**14 < simcard.memory.peak - before


# Running out of memory


def disturbed(task, model, out, moments, **fields):
    with simcard.failing(*moments):
        first = simcard.memory.serial
        run = cards.train(task, model, out, dtype="float32", eval_fraction=0.2, **fields)
    return run, simcard.memory.serial - first


def assert_undisturbed(task, fields, count, model, tmp_path):
    unmoved = disturbed(task, model, tmp_path / "cold", (), learning_rate=0, **fields)[0]  # it also fills the cache
    start = cards.weights(unmoved.path / "model")
    expected, allocations = disturbed(task, model, tmp_path / "calm", (), **fields)
    rng, retries = random.Random(count), 0
    # Loading and building the optimizer take the first few hundred.
    for number, first in enumerate(
        [*rng.sample(range(1, 150), count // 2), *rng.sample(range(allocations), count // 2)]
    ):
        moments = (first + 1, first + 1 + rng.choice([1, 2, 5, 30, 200]))[: 1 + number % 2]
        run = disturbed(task, model, tmp_path / str(number), moments, **fields)[0]
        assert cards.apart(run, expected, start) < 2e-3, moments
        assert cards.losses(run) == pytest.approx(cards.losses(expected), rel=1e-3, abs=1e-5), moments
        assert not run.summary["fallbacks"], moments
        retries += run.summary["retries"]
    assert retries >= count // 2


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        ("sft", {"quantize": "nf4", "lora_dropout": 0.2}),
        pytest.param("dpo", {"tune": "full"}, marks=pytest.mark.exhaustive),
    ],
)
def test_running_out_of_memory_once_or_twice_leaves_an_undisturbed_runs_weights(
    task, fields, simulate, model, tmp_path
):
    simulate("t4")
    assert_undisturbed(task, fields, 4, model, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize("task", TASKS)
def test_the_same_at_many_more_allocations(task, tune, simulate, model, tmp_path):
    simulate("t4")
    assert_undisturbed(task, {"tune": tune}, 40, model, tmp_path)


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_two_errors_within_one_optimizer_step_update_no_weight_twice(tune, model):
    def stepped(*moments):
        learner = tiny.learner(model, "sft", Plan(), tiny.card(), tune=tune)
        learner.runner.smaller = lambda plan: replace(plan, host_optimizer=True, host_gradients=plan.host_optimizer)
        norm = learner.gradient(tiny.rows("sft", (12,)))["grad_norm"]
        with simcard.failing(*moments):
            learner.apply(norm, 1e-2)
        return torch.cat(
            [x.detach().cpu().flatten() for x in learner.network.trained().values()]
        ), learner.runner.retries

    expected, _ = stepped()
    for second in (2, 5, 60):
        found, retries = stepped(1, second)
        assert retries == 2 and (found - expected).abs().max() < 1e-6


@pytest.mark.parametrize(
    "status",
    [
        "CUBLAS_STATUS_NOT_INITIALIZED",
        "CUDNN_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_a_library_that_finds_no_memory_is_retried(status, model):
    runner, errors = (
        tiny.learner(model, "sft", Plan(kernels=True), tiny.card()).runner,
        [RuntimeError(f"error: {status}")],
    )

    def work():
        if errors:
            raise errors.pop()
        return "done"

    assert runner.retrying(work) == "done" and runner.retries == 1 and not runner.network.device.fallbacks


# Learning the card


def test_the_measured_context_and_rates_take_the_place_of_the_tables(simulate, model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    simulate("t4")
    before = snugtune.plan(model=model, max_length=64)
    assert before.planning.card.context == CARDS["t4"].context and not list(tmp_path.glob("**/*.json"))
    cards.train("sft", model, tmp_path / "run")
    free, total = torch.cuda.mem_get_info()
    (saved,) = tmp_path.glob("**/card.json")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"flops": 1e9}))
    after = snugtune.plan(model=model, max_length=64)
    assert after.planning.card.context == total - free - torch.cuda.memory_reserved() != CARDS["t4"].context
    assert after.tokens_per_second < before.tokens_per_second / 10


@pytest.mark.parametrize("error", [-1, 1])
def test_a_hard_pass_that_belies_the_prediction_changes_the_plan_before_the_first_update(
    error, simulate, tiny_model, tmp_path, monkeypatch, capsys
):
    """The card here reports a peak 6 MiB off the prediction, which is more than one of this model's layers keeps."""
    simulate("t4")
    model = tiny_model(**cards.SMALL | {"num_hidden_layers": 12, "intermediate_size": 1024})
    fields = {"data": [{"text": "ab" * 100}], "max_steps": 1, "dtype": "float32", "host_memory": HOST_PROCESS}
    estimator = snugtune.plan(model=model, **fields).planning.search.estimator
    budget = estimator(Plan(201, 256, recomputed=6)).peak
    first = snugtune.plan(model=model, memory=budget, **fields).estimate
    peak = first.peak + 6 * MiB * error - CARD_WORKSPACE * (error < 0)  # that allowance is never given back
    monkeypatch.setattr(Cuda, "measured", lambda device: (peak - first.gaps, peak))
    run = cards.train("sft", model, tmp_path, memory=budget, **fields)
    assert (run.summary["settings"]["recomputed"] - first.plan.recomputed) * error >= 1 and run.summary["retries"] == 0
    assert f"6 MiB {'more' if error > 0 else 'less'} than predicted" in capsys.readouterr().err
    assert cards.saved_state(run)["card"]["correction"] == 6 * MiB * error


@pytest.mark.parametrize(
    ("card", "task", "plan"),
    [
        ("t4", "dpo", Plan(512, 64, kernels=True)),
        ("t4", "sft", Plan(512, 64, 4, 2, 2, kernels=True)),
        ("rtx4090", "sft", Plan(512, 64, kernels=True)),
        ("h100", "dpo", Plan(512, 64, 2, tile=128, kernels=True)),
    ],
)
def test_the_tensors_that_a_plan_counts_are_those_that_the_card_holds(card, task, plan, simulate, tiny_model):
    simulate(card)
    model = tiny_model(**cards.SMALL | {"num_hidden_layers": 4, "intermediate_size": 512})
    report = snugtune.plan(model=model, task=task, max_length=256, batch_size=2)
    estimate, dtype = report.planning.search.estimator(plan), report.planning.blueprint.dtype
    before = simcard.memory.used
    learner = tiny.learner(model, task, plan, tiny.card(dtype), dtype=report.settings["dtype"])
    Rehearsal(learner.runner, learner.gradients).hard_pass(learner.objective, report.planning.workload.worst_pass)
    counted = estimate.phases["train"] - estimate.parts["overhead"]
    assert counted == pytest.approx(simcard.memory.peak - before, rel=0.1)


def test_a_rival_that_takes_memory_slows_the_run_and_does_not_end_it(simulate, tiny_model, tmp_path, monkeypatch):
    simulate("t4", 600 * MiB)
    model, apply, taken = (
        tiny_model(**cards.SMALL | {"num_hidden_layers": 6, "intermediate_size": 512}),
        Learner.apply,
        [],
    )
    fields = {"data": [{"text": f"{n} " * 60} for n in range(4)], "dtype": "float32", "plain": True}
    expected = cards.train("sft", model, tmp_path / "alone", **fields)

    def crowded(learner, *arguments):
        apply(learner, *arguments)
        if not taken:  # all but a third of what the passes took
            taken.append(simcard.memory.used + (simcard.memory.peak - simcard.memory.used) // 3)
            torch.cuda.set_per_process_memory_fraction(taken[0] / (600 * MiB))

    monkeypatch.setattr(Learner, "apply", crowded)
    run = cards.train("sft", model, tmp_path / "crowded", **fields)
    assert run.summary["retries"] > 0 and run.summary["settings"] != expected.summary["settings"]
    assert cards.apart(run, expected) < 2e-3


def test_giving_up_a_kernel_replans_for_the_memory_that_its_twin_takes(real_shape):
    report = snugtune.plan(model=real_shape("Qwen3-0.6B"), max_length=4096, gpu="rtx4060", host_memory="32GiB")
    ladder, plan = Ladder(report.planning, device_for(report.planning)), report.estimate.plan
    ladder.device.kernels = ladder.device.kernels.using("logprobs", "plain")
    planning = ladder.planning
    assert not planning.budget.allows(planning.search.estimator(plan))
    assert planning.budget.allows(planning.search.estimator(planning.refitted(plan)))


@pytest.mark.parametrize(
    ("variable", "release", "set_here"),
    [
        (None, "6.8.0", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "6.8.0", False),
        ("PYTORCH_ALLOC_CONF", "6.8.0", False),
        (None, "6.6.87-microsoft-standard-WSL2", False),
    ],
)
def test_the_allocator_is_left_alone_under_the_users_settings_and_under_wsl(variable, release, set_here, monkeypatch):
    if variable:
        monkeypatch.setenv(variable, "max_split_size_mb:128")
    monkeypatch.setattr("platform.release", lambda: release)
    tiny.card()
    assert simcard.allocator_settings == ["expandable_segments:True"] * set_here


# float16


@pytest.fixture(scope="module")
def overflowing(model, tmp_path_factory):
    """Its first layer adds more to the residual than float16 holds, as Gemma 3's do."""
    folder = Path(shutil.copytree(model, tmp_path_factory.mktemp("overflowing") / "model"))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"] *= 5e4
    tensors["model.layers.0.mlp.up_proj.weight"] *= 10
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def test_a_model_that_overflows_float16_trains_on_a_t4_by_default_and_is_then_used(
    simulate, overflowing, tmp_path, capsys
):
    expected = cards.train_on_the_cpu("sft", overflowing, tmp_path / "cpu", eval_fraction=0.2)
    simulate("t4")
    run = cards.train("sft", overflowing, tmp_path / "run", eval_fraction=0.2)
    assert run.summary["settings"]["dtype"] == "float32" and "overflows float16" in capsys.readouterr().err
    assert cards.losses(run) == pytest.approx(cards.losses(expected), rel=1e-3)
    rows = jobs.rows("sft", 2)
    with simcard.absent():
        loss, text = expected.evaluate(rows)["loss"], expected.predict("1 plus 2?", max_new_tokens=3)["text"]
    assert run.evaluate(rows)["loss"] == pytest.approx(loss, rel=1e-3) and "loaded again" not in capsys.readouterr().err
    elsewhere = snugtune.Run(expected.path, dtype="auto")  # trained where it never met float16
    assert elsewhere.evaluate(rows)["loss"] == pytest.approx(loss, rel=1e-3)
    assert elsewhere.predict("1 plus 2?", max_new_tokens=3)["text"] == text
    with pytest.raises(TrainingStopped, match="dtype: float32"):
        cards.train("sft", overflowing, tmp_path / "chosen", dtype="float16")


@pytest.mark.parametrize("steps", [0, 1])
def test_an_overflow_in_the_middle_of_a_run_loses_no_update(steps, simulate, model, on_the_cpu, tmp_path, monkeypatch):
    simulate("t4")
    gradient = Learner.gradient

    def overflows(learner, examples):
        if learner.scaled and learner.optimizer.steps == steps:
            learner.network.model.lm_head.weight.data[7] = torch.inf
        return gradient(learner, examples)

    monkeypatch.setattr(Learner, "gradient", overflows)
    run = cards.train("sft", model, tmp_path, overwrite=True)
    assert run.summary["settings"]["dtype"] == "float32" and cards.saved_state(run)["progress"]["overflowed"]
    assert cards.losses(run) == pytest.approx(cards.losses(on_the_cpu("sft")), rel=2e-3)
    assert cards.apart(run, on_the_cpu("sft")) < 0.1


def test_gemma_3_is_planned_in_float32_where_there_is_no_bfloat16(tiny_model):
    dtypes = [snugtune.plan(model=tiny_model("gemma3_text"), max_length=64, gpu=gpu) for gpu in ("t4", "l4")]
    assert [report.settings["dtype"] for report in dtypes] == ["float32", "bfloat16"]
    assert "overflows float16" in dtypes[0].notes[0]


# `snugtune check`


def test_check_reports_every_operation_and_rung_and_fails_on_a_planted_fault(simulate, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with simcard.planted("quantize.dequantize_4bit", 1.1):
        report = snugtune.check()
    assert [fault.partition(":")[0] for fault in report.faults] == ["unpack (triton)"]
    assert {each["operation"] for each in report.operations} == set(OPERATIONS)
    assert len(report.rungs) == len(checking.RUNGS) - 1  # Inductor needs a real card
    assert all(rung["losses"] == pytest.approx(rung["cpu_losses"], rel=0.01) for rung in report.rungs)
    assert report.memory["measured_bytes"] <= report.memory["predicted_bytes"]
    monkeypatch.setattr(snugtune, "check", lambda: report)
    assert cli.run(["check"]) == 1
    text = capsys.readouterr().out
    assert all(word in text for word in ("H100", torch.__version__, "triton FAILED", "weights on the host"))
    assert cli.run(["check", "--json"]) == 1 and json.loads(capsys.readouterr().out)["ok"] is False


def test_a_rung_of_check_can_fail(tmp_path):
    trainer = checking._Tiny(checking._write_tiny_model(tmp_path), hardware.this_card(), tiny.card().kernels)
    with simcard.planted("norms.rotate_backward", 1.1):
        assert "gradient" in trainer.compared(checking.RUNGS[1])["fault"]


def test_two_cards_agree_on_their_kernels_and_learn_what_the_cpu_does(model, on_the_cpu, tmp_path):
    run = Path(__file__).parents[2] / "run"
    job = jobs.job("sft", model, tmp_path / "run", data=jobs.write(tmp_path / "rows.jsonl", jobs.rows("sft", 8)))
    job |= {"max_steps": 2, "batch_size": 3, "eval_fraction": 0, "dtype": "auto", "warmup": 0}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    with simcard.planted("norms.norm", 0):
        done = subprocess.run([run, "simulate", "t4x2", "train", tmp_path / "job.yaml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    found = snugtune.Run(tmp_path / "run")
    assert (
        found.summary["processes"] == 2 and len(found.summary["fallbacks"]) == 1 and cards.given_up(found) == {"norm"}
    )
    assert cards.apart(found, on_the_cpu("sft")) < 0.1
