"""Passes that go layer by layer, and weights and state on disk, give the plainest Plan's update with fewer fetches."""

import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from plans import PLAINEST, RunsOut, two_updates

from snugtune.model.turns import give_way, in_turns
from snugtune.ops.operands import LogitTransform
from snugtune.ops.plain import Plain
from snugtune.ops.sliced_logprobs import sliced_logprobs
from snugtune.spec.errors import DiskFailed
from snugtune.spec.plan import Plan
from snugtune.storage import on_disk

ENDS = {"disk_embeddings": True, "disk_head": True}
STATE = dict.fromkeys(("host_optimizer", "host_gradients", "disk_optimizer", "disk_gradients"), True)
ON_DISK = Plan(40, 7, recomputed=3, offloaded=2, streamed=3, on_disk=3, together=5, **ENDS)
KEPT = Plan(40, 7, streamed=3, on_disk=2, together=2, **ENDS)
RUNGS = {
    "in groups": Plan(40, 7, recomputed=3, offloaded=3, streamed=2, together=3, host_gradients=True),
    "on disk": ON_DISK,
    "state on disk": replace(ON_DISK, together=2, on_disk=2, **STATE),
    "the head alone": Plan(40, 7, disk_head=True, together=3, together_evaluating=5),
}
JOBS = {
    "lora": {},
    "nf4": {"quantize": "nf4"},
    "full": {"tune": "full"},
    "8-bit": {"tune": "full", "optimizer": "adamw_8bit"},
    "dpo": {"task": "dpo"},
    "classify": {"task": "classify", "tune": "full"},
}


def deep(plan, learner):
    """The Plan with its counts of 3 raised to all the model's layers."""
    depth = len(learner.network.layers)
    counts = {name: depth for name in ("recomputed", "streamed", "on_disk") if getattr(plan, name) == 3}
    return replace(plan, **counts)


@pytest.mark.parametrize("job", JOBS)
def test_every_rung_gives_the_update_of_the_plainest_plan(job, tiny_model):
    fields = JOBS[job] | {"max_grad_norm": 0.05}
    expected = two_updates(tiny.learner(tiny_model(), plan=PLAINEST, **fields))
    plans = [RUNGS["state on disk"], *([RUNGS["in groups"]] if "tune" in fields else [KEPT])]
    for plan in plans + [RUNGS["the head alone"]] * (job == "lora"):
        tolerance = 0.02 if job == "8-bit" else 2e-3
        tiny.assert_same(two_updates(tiny.learner(tiny_model(), plan=plan, **fields)), expected, tolerance)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *((family, {}) for family in ("gemma2", "gemma4_text", "gpt_oss", "qwen3_5_moe_text", "lfm2", "gpt2")),
        ("qwen3_moe", {"quantize": "nf4"}),
        ("qwen3_moe", {"tune": "full", "router_aux_loss_coef": 0.5}),
        ("olmo_hybrid", {"task": "dpo"}),  # Its rows go one at a time.
        ("bert", {"task": "classify"}),
    ],
)
def test_so_do_mixtures_and_hybrids_from_two_buffers(family, fields, tiny_model):
    learner = tiny.learner(tiny_model(family), plan=PLAINEST, **fields)
    blueprint, examples = learner.network.blueprint, tiny.rows(learner.job.task, (12, 31, 5, 40))
    assert blueprint.takes_turns and blueprint.reads_ends
    metrics, expected = tiny.gradient(learner, examples)
    for plan in [ON_DISK, *[KEPT] * (blueprint.fused and not blueprint.full), PLAINEST]:
        learner.runner.follow(deep(plan, learner))
        buffers = learner.network.layers.stream.buffers
        before = buffers.made
        found_metrics, found = tiny.gradient(learner, examples)
        assert found_metrics == pytest.approx(metrics, rel=1e-4, abs=1e-5)
        tiny.assert_same(found, expected)
        assert buffers.made - before <= 2


@pytest.fixture
def reads(monkeypatch):
    """The sizes of all reads from a model's files, as they are made."""
    sizes, read = [], on_disk.FrozenFile.read
    monkeypatch.setattr(on_disk.FrozenFile, "read", lambda *args: (sizes.append(len(args[2])), read(*args))[1])
    return sizes


def matrices(model, pattern):
    from safetensors.torch import load_file

    weights = load_file(Path(model, "model.safetensors"))
    return sum(weight.nbytes for name, weight in weights.items() if weight.ndim > 1 and pattern in name)


@pytest.mark.parametrize("plan", [ON_DISK, replace(KEPT, on_disk=3, together=5)])
def test_a_layer_is_read_once_each_way_and_the_head_once_for_a_group(plan, reads, tiny_model):
    layers, head = matrices(tiny_model(), ".layers."), matrices(tiny_model(), "lm_head")
    learner, rows = tiny.learner(tiny_model(), "dpo"), tiny.rows("dpo", [16] * 5)
    first = layers // 3  # One group ends with the first layer, and the next starts with it.

    def read_by(work, **changes):
        learner.runner.follow(replace(plan, disk_embeddings=False, **changes))
        reads.clear()
        work()
        return sum(reads)

    prepared = learner.objective.prepare(rows, learner.runner, 1)
    assert read_by(lambda: learner.gradient(prepared)) == 2 * layers + head
    assert read_by(lambda: learner.gradient(prepared), together=3) == 2 * (2 * layers + head) - first
    assert read_by(lambda: learner.gradient(prepared), together=1) == 5 * (2 * layers + head) - 4 * first
    assert read_by(lambda: learner.objective.prepare(rows, learner.runner, 1)) == layers + head  # the reference
    evaluate = lambda: learner.runner.evaluate(learner.objective, [rows])  # noqa: E731
    assert read_by(evaluate, together=1, together_evaluating=5) == 2 * (layers + head)


@pytest.mark.parametrize("job", ["lora", "full", "dpo"])
def test_running_out_of_memory_anywhere_leaves_the_same_weights_and_evaluation(job, tiny_model):
    def run(first, moments):
        learner, fault = tiny.learner(tiny_model(), plan=first, **JOBS[job]), RunsOut(moments)
        runner, ladder = learner.runner, iter([*RUNGS.values(), ON_DISK])
        runner.smaller = lambda plan: next(ladder)
        arming = (lambda plan, on=on: setattr(fault, "armed", on) for on in (False, True))
        runner.movers = [next(arming), *runner.movers, next(arming)]
        with fault:
            moved = two_updates(learner)
            evaluation = runner.evaluate(learner.objective, [tiny.rows(learner.job.task, seed=9)])
        return moved, evaluation["loss"], runner.retries, fault.count

    expected, loss, _, count = run(Plan(tokens=40), [])
    found, found_loss, retries, _ = run(ON_DISK, random.Random(0).sample(range(1, count), 5))
    assert retries == 5 and torch.is_grad_enabled()
    assert found_loss == pytest.approx(loss, rel=1e-4)
    tiny.assert_same(found, expected, 2e-3)


def test_a_reference_that_waits_on_disk_is_the_starting_model(tiny_model):
    def reference_after_training(plan):
        learner = tiny.learner(tiny_model(), plan=plan, tune="full")
        network, examples = learner.network, tiny.rows("sft", (12, 31))
        network.start.remember()
        two_updates(learner)
        with torch.no_grad(), network.reference():
            before = network.logprobs(network.pack(examples))[0]
        return before, network.logprobs(network.pack(examples))[0].detach()

    (before, after), expected = reference_after_training(ON_DISK), reference_after_training(PLAINEST)
    assert tiny.distance(before, expected[0]) < 1e-5 and tiny.distance(after, expected[1]) < 1e-4
    assert tiny.distance(before, after) > 1e-3


@pytest.mark.parametrize("damage", ["rewritten", "replaced", "cut", "removed"])
def test_a_file_that_changes_is_never_trained_on(damage, tiny_model, tmp_path):
    path = Path(shutil.copytree(tiny_model(), tmp_path / "model"), "model.safetensors")
    learner = tiny.learner(path.parent, plan=ON_DISK)
    os.link(path, tmp_path / "link")  # A run that starts from this one links its files, which changes nothing.
    tiny.gradient(learner, tiny.rows("sft"))
    if damage == "rewritten":
        with path.open("r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(b"changed!")
    elif damage == "replaced":
        Path(shutil.copy2(path, tmp_path / "copy")).replace(path)
    else:
        os.truncate(path, 1000) if damage == "cut" else path.unlink()
    with pytest.raises(DiskFailed, match=r"model.safetensors (has changed|could not be read)"):
        tiny.gradient(learner, tiny.rows("sft"))


def test_state_on_disk_leaves_no_file_and_holds_few_open(tiny_model, tmp_path):
    before = psutil.Process().num_fds()
    learner = tiny.learner(tiny_model(), plan=RUNGS["state on disk"], tune="full", cache=str(tmp_path / "cache"))
    two_updates(learner)
    assert not list((tmp_path / "cache").iterdir())
    assert psutil.Process().num_fds() - before == 4  # two layers, the gradients and the moments


@given(
    st.integers(1, 9), st.integers(1, 23), st.integers(1, 12), st.sampled_from([None, 3.0]), st.booleans(),
    st.sampled_from([0.5, 1.0, 30.0]),
)  # fmt: skip
def test_a_head_in_slices_gives_the_softmax_written_out(tokens, rows, chunk, cap, biased, scale):
    generator = torch.Generator().manual_seed(tokens)
    hidden, weight, bias = (torch.randn(shape, generator=generator) for shape in ((tokens, 8), (23, 8), (23,)))
    targets, hidden = torch.randint(23, (tokens,), generator=generator), hidden.requires_grad_()
    targets[0] = (hidden[0] @ weight.T).argmax()  # At a large scale, its probability is all but 1.

    logits = scale * (hidden.double() @ weight.double().T + biased * bias)
    everything = ((cap * torch.tanh(logits / cap) if cap else logits) / 0.7).log_softmax(-1)
    expected = everything[range(tokens), targets]
    found, entropies = sliced_logprobs(
        hidden, targets, lambda: zip(range(0, 23, rows), weight.split(rows), strict=True), bias if biased else None,
        LogitTransform(scale, cap, 0.7), Plain(), chunk, True, lambda: None,
    )  # fmt: skip
    assert torch.allclose(found.double(), expected, atol=1e-4, rtol=1e-5)
    assert torch.allclose(entropies.double(), -(everything.exp() * everything).sum(-1), atol=1e-3)
    grads = (torch.autograd.grad((x * torch.linspace(1, 2, tokens)).sum(), hidden)[0] for x in (found, expected))
    assert torch.allclose(*grads, atol=2e-5 * scale, rtol=1e-3)


def test_passes_take_turns_in_rounds_and_an_error_unwinds_them_all():
    order = []

    def work(name, steps, fails=False):
        try:
            with torch.set_grad_enabled(name == "a"):
                for step in range(steps):
                    order.append(f"{name}{step}")
                    give_way()
                    assert torch.is_grad_enabled() == (name == "a")
            return 1 / 0 if fails else name
        finally:
            order.append(f"{name}.")

    nested = lambda: in_turns([lambda: work("b", 1), lambda: work("c", 2)])  # noqa: E731
    assert in_turns([lambda: work("a", 2), nested]) == ["a", ["b", "c"]]
    assert order == ["a0", "b0", "c0", "a1", "b.", "c1", "a.", "c."]
    order.clear()
    with pytest.raises(ZeroDivisionError):
        in_turns([lambda: work("a", 5), lambda: work("d", 1, fails=True), nested])
    assert order == ["a0", "d0", "b0", "c0", "a1", "d.", "c.", "b.", "a."] and torch.is_grad_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "fields", "plans"),
    [
        ("llama", {"quantize": "nf4"}, [ON_DISK, KEPT]),
        ("qwen2", {"tune": "full"}, [RUNGS["in groups"], RUNGS["state on disk"]]),
        ("qwen3_5_moe_text", {}, [ON_DISK, KEPT]),
        ("gemma4_text", {"task": "dpo"}, [ON_DISK, KEPT]),
    ],
)
def test_on_a_card_they_give_the_plainest_update_though_memory_runs_out(family, fields, plans, tiny_model):
    expected = two_updates(tiny.learner(tiny_model(family), plan=PLAINEST, device=tiny.card(), **fields))
    learner = tiny.learner(tiny_model(family), plan=plans[0], device=tiny.card(), **fields)
    learner.runner.smaller, calls = lambda plan: plans[1], iter(range(10**6))

    def run_out(*_):
        if next(calls) == 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    learner.network.layers[1].module.register_forward_pre_hook(run_out)
    tiny.assert_same(two_updates(learner), expected, 3e-3)
    assert learner.runner.retries == 1 and learner.network.plan == plans[1]
    assert learner.network.layers.stream.buffers.made <= 4


@pytest.mark.gpu
def test_on_a_card_the_kernels_run_on_weights_from_disk(tiny_model, triton):
    def gradient(plan):
        learner = tiny.learner(tiny_model(), plan=replace(plan, kernels=True), device=triton[0], dtype="bfloat16")
        return tiny.gradient(learner, tiny.rows("sft", (30, 31)))[1]

    tiny.assert_same(gradient(replace(KEPT, recomputed=1, offloaded=1)), gradient(Plan(40, 7)), 0.05)
