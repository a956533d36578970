"""Faults planted in each kernel are caught, cost that operation alone, and do not reach the weights."""

import re
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import cards
import pytest
import simcard
import tiny
import torch

import snugtune
from snugtune.api import checking
from snugtune.api.card import Tryout
from snugtune.engine import hardware
from snugtune.ops import kernels
from snugtune.ops.candidates import first_choices
from snugtune.ops.fast import Fast
from snugtune.spec.kernels import OPERATIONS, Kernels
from snugtune.spec.plan import Plan
from snugtune.tuning.bench import Bench

pytestmark = pytest.mark.simulated
# Each kernel, the operations that launch it, and how many tensors it writes in the first of them.
KERNELS = {
    "scaled_mm": (["fp8_matmul"], 1),
    "int_mm": (["int8_matmul"], 1),
    "int8.matmul": (["int8_matmul"], 1),
    "int8.from_sums": (["int8_sums"], 1),
    "quantize.to_8bit": (["fp8_codes", "int8_codes"], 2),
    "quantize.transpose": (["fp8_codes", "int8_codes"], 2),
    "quantize.dequantize_4bit": (["unpack"], 1),
    "quantize.dequantize_mxfp4": (["unpack"], 1),
    "quantize.dequantize_8bit": (["unpack"], 1),
    "norms.norm": (["norm"], 3),
    "norms.norm_backward": (["norm"], 3),
    "norms.rotate": (["rotary"], 1),
    "norms.rotate_backward": (["rotary"], 1),
    "gates.gate": (["lora_gate", "gate"], 3),
    "gates.gate_backward": (["lora_gate", "gate"], 4),
    "quantize.merge_scales": (["lora_gate"], 3),
    "adapters.join": (["adapters"], 2),
    "adapters.add_grads": (["adapters"], 6),
    "lora.dropout": (["dropout"], 1),
    "lora.lora_down": (["lora_down"], 1),
    "lora.lora_up": (["lora_up"], 1),
    "lora_grads.add": (["lora_grads"], 6),
    "experts.matmul": (["experts"], 1),
    "experts.outer": (["experts"], 1),
    "experts.gate": (["expert_gate"], 1),
    "experts.gate_backward": (["expert_gate"], 2),
    "few_rows.linear": (["few_rows"], 1),
    "few_rows.round_rows": (["few_rows"], 2),
    "few_rows.grouped": (["few_rows"], 1),
    "decoding.attend": (["decode_attention"], 2),
    "decoding.merge": (["decode_attention"], 3),
    "logprobs.terms": (["logprobs"], 2),
    "adamw.adamw": (["adamw"], 5),
    "attention.forward": (["attention"], 2),
    "attention.backward_queries": (["attention"], 2),
    "attention.backward_keys": (["attention"], 2),
    "attention.add_spares": (["attention"], 1),
    "heads.forward": (["per_head"], 1),
    "heads.backward": (["per_head"], 2),
    "convolution.forward": (["convolution"], 1),
    "convolution.backward": (["convolution"], 1),
    "delta.prepare": (["delta_rule"], 3),
    "delta.forward": (["delta_rule"], 2),
    "delta.backward_states": (["delta_rule"], 2),
    "delta.backward_pairs": (["delta_rule"], 3),
    "delta.backward_queries": (["delta_rule"], 2),
    "delta.backward_keys": (["delta_rule"], 3),
    "delta.step": (["delta_step"], 2),
    "flash_varlen": (["row_attention"], 4),
    "cudnn_attention": (["even_attention"], 4),
}
OF_MIXTURES = [
    name
    for name in KERNELS
    if name.startswith(("experts.", "few_rows.g", "quantize.dequantize_m", "quantize.dequantize_8"))
]
OF_HYBRIDS = [name for name in KERNELS if name.startswith(("heads.", "convolution.", "delta."))]
WITHOUT_FP8 = "few_rows.round_rows"  # A card that multiplies FP8 never launches it.
OF_INT8 = [name for name in KERNELS if name.startswith("int")]
WRONG = (0, -1, 1.1, "last tile", "compile")
FAULTS = (*WRONG, "crash")
EVEN = [{"input_ids": list(range(5, 261)) * 2}] * 2
# Between them, these jobs launch every kernel but those `OF_MIXTURES` and `OF_HYBRIDS`.
JOBS = {
    "fp8": {"quantize": "fp8"},
    "int8": {"quantize": "int8"},
    "nf4": {"quantize": "nf4", "lora_dropout": 0.1},
    "full": {"tune": "full", "data": EVEN, "batch_size": 1, "learning_rate": 1e-3},
}


@cache
def cases():
    plannings = [checking._planning(family, fields, hardware.this_card()) for family, fields in checking._JOBS]
    return list(dict.fromkeys(case for planning in plannings for case in Tryout.of(planning).cases))


def fault_in(operation, kernel):
    card = hardware.this_card()
    candidate = kernel if kernel == "int_mm" else first_choices(card.abilities, torch.bfloat16)[operation]
    chosen = Kernels(fp8_matmul="scaled_mm").using(operation, candidate)
    own = [case for case in cases() if case.operation == operation]
    return Bench(card, 0, card.memory).trial(chosen, torch.bfloat16, own, False).fault


def test_the_list_has_every_kernel():
    sources = Path(kernels.__file__).parent.glob("[!_]*.py")
    public = {f"{path.stem}.{name}" for path in sources for name in re.findall(r"def ([a-z]\w*)", path.read_text())}
    assert {name for name in public if not name.startswith("common.")} == {name for name in KERNELS if "." in name}
    assert {case.operation for case in cases()} == set(OPERATIONS)


def sampled(kernel):
    """The delta rule's kernels are slow to simulate, so one stands for them all."""
    slow = kernel.startswith("delta.") and kernel not in ("delta.backward_states", "delta.step")
    return pytest.param(kernel, marks=[pytest.mark.exhaustive] * slow)


@pytest.mark.parametrize("kernel", [sampled(kernel) for kernel in KERNELS if kernel != WITHOUT_FP8])
def test_each_fault_in_each_kernel_is_caught(kernel):
    operations, written = KERNELS[kernel]
    for operation in operations:
        assert fault_in(operation, kernel) is None
        for fault in WRONG:
            with simcard.planted(kernel, fault):
                said = str(fault_in(operation, kernel))
                assert ("a fault planted" if fault == "compile" else "wrong results") in said, fault
    for output in range(written if written > 1 else 0):
        with simcard.planted(kernel, 1.1, output):
            assert "wrong results" in str(fault_in(operations[0], kernel)), output


def test_faults_in_rounding_to_fp8_are_caught_on_a_t4(simulate):
    simulate("t4")
    card = hardware.this_card()
    found = Tryout.of(checking._planning("llama", {"quantize": "fp8"}, card)).cases
    own = [case for case in found if case.operation == "few_rows"]
    trial = partial(Bench(card, 0, card.memory).trial, Kernels(few_rows="triton"), torch.float16, own, False)
    assert own and trial().fault is None
    for fault in WRONG:
        with simcard.planted(WITHOUT_FP8, fault, 0):
            assert ("a fault planted" if fault == "compile" else "wrong results") in str(trial().fault), fault


@pytest.fixture(scope="module")
def healthy(tiny_model, tmp_path_factory):
    """healthy(job) is that run with no fault planted."""

    @cache
    def run(job):
        found = cards.train(
            "sft", tiny_model(**cards.SMALL), tmp_path_factory.mktemp(job), dtype="float16", **JOBS[job]
        )
        assert not found.summary["fallbacks"]
        return found

    return run


def assert_survives(job, plants, healthy, model, out, monkeypatch):
    expected = healthy(job)
    monkeypatch.setenv("XDG_CACHE_HOME", str(out / "cache"))
    with ExitStack() as stack:
        for kernel, fault in plants.items():
            stack.enter_context(simcard.planted(kernel, fault))
        run = cards.train("sft", model, out / "run", dtype="float16", **JOBS[job])
    struck = {operation for kernel in plants for operation in KERNELS[kernel][0]} & set(expected.summary["kernels"])
    assert struck and cards.given_up(run) == struck
    assert set(run.summary["kernels"]) == set(expected.summary["kernels"]) - struck
    assert cards.losses(run) == pytest.approx(cards.losses(expected), rel=5e-3)
    assert cards.apart(run, expected, cards.weights(model) if job == "full" else 0) < (0.35 if job == "fp8" else 0.1)


@pytest.mark.parametrize(
    ("job", "plants"),
    [
        pytest.param(
            "fp8",
            {"quantize.transpose": -1, "gates.gate_backward": 1.1, "norms.rotate": "compile", "flash_varlen": 0},
            marks=pytest.mark.exhaustive,
        ),
        (
            "nf4",
            {
                "quantize.dequantize_4bit": "last tile",
                "lora.lora_down": "crash",
                "norms.norm_backward": 0,
                "flash_varlen": -1,
            },
        ),
        pytest.param(
            "full",
            {"adamw.adamw": "crash", "attention.backward_keys": "last tile", "cudnn_attention": 1.1},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_run_gives_up_just_the_broken_operations(job, plants, healthy, tiny_model, tmp_path, monkeypatch, capsys):
    assert_survives(job, plants, healthy, tiny_model(**cards.SMALL), tmp_path, monkeypatch)
    said = capsys.readouterr().err
    assert "wrong results" in said and "snugtune check" in said and ("SIGSEGV" in said) == ("crash" in plants.values())


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "kernel", [name for name in KERNELS if name not in (*OF_MIXTURES, *OF_HYBRIDS, *OF_INT8, WITHOUT_FP8)]
)
def test_a_run_survives_each_fault_in_each_kernel(kernel, fault, healthy, tiny_model, tmp_path, monkeypatch):
    needs = {"fp8": ("scaled_mm", "quantize.t", "quantize.m", "gates."), "full": ("adamw", "cudnn")}
    job = next((job for job, prefixes in needs.items() if kernel.startswith(prefixes)), "nf4")
    assert_survives(job, {kernel: fault}, healthy, tiny_model(**cards.SMALL), tmp_path, monkeypatch)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kernels", "instead"),
    [(["int8.matmul"], "int_mm"), (["int8.matmul", "int8.from_sums"], "int_mm"), (["int8.matmul", "int_mm"], None)],
)
def test_an_int8_run_takes_the_next_matmul_that_is_right(kernels, instead, healthy, tiny_model, tmp_path, monkeypatch):
    expected = healthy("int8")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with ExitStack() as stack:
        for kernel in kernels:
            stack.enter_context(simcard.planted(kernel, 1.1))
        run = cards.train("sft", tiny_model(**cards.SMALL), tmp_path / "run", dtype="float16", **JOBS["int8"])
    assert expected.summary["kernels"]["int8_matmul"] == "triton"
    assert run.summary["kernels"].get("int8_matmul") == instead
    assert cards.given_up(run) == {KERNELS[kernel][0][0] for kernel in kernels}
    assert cards.losses(run) == pytest.approx(cards.losses(expected), rel=5e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", ["delta.backward_keys", "convolution.forward"])
def test_a_hybrids_run_gives_up_just_the_broken_operation(kernel, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = tiny_model("qwen3_5_text", num_hidden_layers=1, layer_types=None)
    expected = cards.train("sft", model, tmp_path / "plain", dtype="float16", plain=True)
    with simcard.planted(kernel, -1):
        run = cards.train("sft", model, tmp_path / "run", dtype="float16")
    assert cards.given_up(run) == set(KERNELS[kernel][0]) and "per_head" in run.summary["kernels"]
    assert cards.losses(run) == pytest.approx(cards.losses(expected), rel=5e-3)


@pytest.mark.parametrize("scale", [0, -1, 1.1, 2])
def test_the_rehearsal_catches_an_adapters_term_that_the_child_could_not_see(scale, tiny_model, monkeypatch):
    lora_up = Fast.lora_up

    def scaled(ops, y, low, *rest):
        return lora_up(ops, y, low if ops.kernels.lora_up == "plain" else scale * low, *rest)

    monkeypatch.setattr(Fast, "lora_up", scaled)
    plan, device = Plan(kernels=True), tiny.card()
    learner = tiny.learner(
        tiny_model(**cards.SMALL), "sft", plan, device, nudged=False, dtype="bfloat16", lora_dropout=0.1
    )
    tiny.rehearse(learner, [(12,)])
    assert [each.operation for each in device.fallbacks] == ["lora_up"] and learner.network.plan == plan
    assert not any(weight.any() for name, weight in learner.network.trained().items() if "lora_b" in name)


def test_the_rehearsal_allows_for_a_model_that_magnifies_rounding(tiny_model):
    """As Qwen2's first layer does, with its huge biases."""
    model = tiny_model("qwen2", hidden_size=256, initializer_range=0.05, num_hidden_layers=1)
    learner = tiny.learner(model, "sft", Plan(kernels=True), tiny.card(), nudged=False, dtype="bfloat16")
    attention, generator = learner.network.layers[0].module.self_attn, torch.Generator().manual_seed(0)
    for bias in (attention.q_proj.bias, attention.k_proj.bias):
        bias.data.copy_(20 * torch.randn(len(bias), generator=generator) * (torch.arange(len(bias)) % 5 == 0))
    tiny.rehearse(learner, [(100,)])
    assert not learner.network.device.fallbacks


@pytest.mark.parametrize(("kernel", "operation"), [("adamw.adamw", "adamw"), ("attention.forward", "attention")])
def test_a_kernel_that_fails_after_it_has_passed_is_given_up_alone(kernel, operation, healthy, tiny_model, tmp_path):
    job = "full" if operation == "adamw" else "nf4"
    expected, model = healthy(job), tiny_model(**cards.SMALL)  # which has left its verdict in the cache
    with simcard.planted(kernel, "compile"):
        run = cards.train("sft", model, tmp_path, dtype="float16", **JOBS[job])
    assert cards.given_up(run) == {operation} and "norm" in run.summary["kernels"]
    assert cards.saved_state(run)["card"]["kernels"][operation] == "plain"
    assert cards.apart(run, expected, cards.weights(model) if job == "full" else 0) < 0.1


def test_eval_and_predict_are_checked_too(healthy, tmp_path, monkeypatch, capsys):
    path, rows = healthy("nf4").path, cards.jobs.rows("sft", 3)

    def used(**options):
        run = snugtune.Run(path, **options)
        return run.evaluate(rows, base=False)["loss"], run.predict("1 plus 2?", max_new_tokens=4)["text"]

    with simcard.planted("norms.rotate", -1):
        loss, text = used(plain=True)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        assert "Not using" not in capsys.readouterr().err
        assert used() == (pytest.approx(loss, rel=2e-3), text)
    assert capsys.readouterr().err.count("Not using the fast path for rotary embeddings") == 2
