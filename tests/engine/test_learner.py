import pytest
import stock
import tiny
import torch
from bitsandbytes import functional
from bitsandbytes.optim import AdamW8bit

from snugtune.engine import optimizer
from snugtune.model import layers as model_layers
from snugtune.spec.errors import TrainingStopped
from snugtune.spec.plan import Plan


def weights(learner):
    return {name: weight.detach().float().clone() for name, weight in learner.network.trained().items()}


def train(learner, steps, rate):
    for step in range(steps):
        metrics = learner.gradient(tiny.rows("sft", (20, 30), seed=step % 4))
        learner.apply(metrics["grad_norm"], rate)
    return metrics["loss"]


@pytest.mark.parametrize(("name", "theirs"), [("adamw", torch.optim.AdamW), ("adamw_8bit", AdamW8bit)])
def test_steps_equal_the_stock_optimizer_with_clipping_and_decay(name, theirs, tiny_model, tmp_path):
    learner = tiny.learner(tiny_model(), tune="full", optimizer=name, weight_decay=0.5, max_grad_norm=0.3)
    model, before = stock.twin(learner.network, tmp_path), weights(learner)
    groups = [[weight for weight in model.parameters() if (weight.ndim > 1) == matrix] for matrix in (True, False)]
    reference = theirs([{"params": groups[0], "weight_decay": 0.5}, {"params": groups[1], "weight_decay": 0.0}], 1e-3)
    for step in range(3):
        stock.sft_loss(model, tiny.rows("sft", (20, 30), seed=step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        reference.step()
        reference.zero_grad()
    train(learner, 3, 1e-3)
    expected = {name: weight.detach() - before[name] for name, weight in model.named_parameters()}
    tiny.assert_same({name: after - before[name] for name, after in weights(learner).items()}, expected, 0.01)


def test_8_bit_steps_do_not_leave_the_order_of_decay_to_bitsandbytes(tiny_model, monkeypatch):
    decays, update = [], functional.optimizer_update_8bit_blockwise
    monkeypatch.setattr(functional, "optimizer_update_8bit_blockwise", lambda *a: decays.append(a[-1]) or update(*a))
    train(tiny.learner(tiny_model(), tune="full", optimizer="adamw_8bit", weight_decay=0.5), 1, 1e-3)
    assert set(decays) == {0}


def test_small_updates_survive_16_bit_weights(tiny_model, monkeypatch):
    """At 2e-5 an update is far below half a bfloat16 step for most of these weights."""

    def change(dtype):
        learner = tiny.learner(tiny_model(), tune="full", dtype=dtype)
        before, first = weights(learner), learner.gradient(tiny.rows("sft", (20, 30), seed=3))["loss"]
        gain = first - train(learner, 32, 2e-5)
        return torch.cat([(after - before[name]).flatten() for name, after in weights(learner).items()]), gain

    exact, exact_gain = change("float32")
    for dtype in ("bfloat16", "float16"):
        moved, gain = change(dtype)
        assert moved @ exact / (exact @ exact) == pytest.approx(1, abs=0.05)
        assert gain == pytest.approx(exact_gain, rel=0.1)
    monkeypatch.setattr(optimizer, "round_stochastically", lambda exact, dtype, generator: exact.to(dtype))
    assert change("bfloat16")[1] < 0.3 * exact_gain


def test_16_bit_steps_are_bit_equal_wherever_the_state_lives(tiny_model):
    plans = Plan(), Plan(recomputed=3, streamed=3, host_gradients=True, host_optimizer=True)
    first, second = (tiny.learner(tiny_model(), plan=plan, tune="full", dtype="bfloat16") for plan in plans)
    train(first, 2, 1e-3), train(second, 2, 1e-3)
    tiny.assert_same(weights(first), weights(second), 0)


def test_a_float16_overflow_redoes_the_update_at_a_lower_scale(tiny_model):
    half = tiny.learner(tiny_model(), dtype="float16")
    half.loss_scale = 2.0**30
    found = tiny.gradient(half, tiny.rows("sft"))[1]
    assert half.loss_scale < 2.0**30
    tiny.assert_same(found, tiny.gradient(tiny.learner(tiny_model()), tiny.rows("sft"))[1], 0.02)


def test_a_loss_that_is_not_finite_never_reaches_the_weights(tiny_model):
    learner = tiny.learner(tiny_model())
    before = weights(learner)
    learner.network.model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(TrainingStopped, match="loss is not finite on rows 0, 1"):
        train(learner, 1, 1e-3)
    tiny.assert_same(weights(learner), before, 0)


@pytest.fixture
def traced(monkeypatch):
    """Compile through dynamo and autograd's tracer, but skip generating code, which takes a minute on a CPU."""
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend="aot_eager"))
    yield
    model_layers._compiled.cache_clear()
    torch.compiler.reset()


def test_compiled_layers_pass_the_rehearsal_and_give_the_plain_gradient(tiny_model, traced):
    fields = {"quantize": "nf4"}
    learner = tiny.learner(tiny_model("granite"), "dpo", Plan(compiled=True), **fields)
    tiny.rehearse(learner, [(60, 30, 30)])
    assert learner.network.plan == Plan(compiled=True)
    expected = tiny.gradient(tiny.learner(tiny_model("granite"), "dpo", **fields), tiny.rows("dpo"))[1]
    tiny.assert_same(tiny.gradient(learner, tiny.rows("dpo"))[1], expected)


class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: torch.zeros_like(grad))


def fails(*_, **__):
    raise torch._dynamo.exc.TorchDynamoException("no compiler")


@pytest.mark.parametrize(
    "broken", [lambda forward: lambda *a, **k: NoGradient.apply(forward(*a, **k)), lambda _: fails]
)
def test_a_compiler_that_fails_or_is_silently_wrong_is_dropped(broken, tiny_model, monkeypatch):
    monkeypatch.setattr(model_layers, "_compiled", broken)
    learner, said = tiny.learner(tiny_model("granite"), "dpo", Plan(compiled=True)), []
    learner.runner.tell = said.append
    tiny.rehearse(learner, [(60, 30, 30)])
    assert learner.network.plan == Plan()
    assert len(said) == 1 and "compiled layers" in said[0]


@pytest.mark.parametrize(("family", "fields"), [("falcon", {}), ("mixtral", {"quantize": "nf4"})])
def test_all_layers_share_their_graphs(family, fields, tiny_model, monkeypatch):
    def graphs(layers):
        made, compile_ = [], torch.compile
        with monkeypatch.context() as patch:
            patch.setattr(torch, "compile", lambda f: compile_(f, backend=lambda graph, _: made.append(1) or graph))
            model = tiny_model(family, num_hidden_layers=layers)
            learner = tiny.learner(model, "reward", Plan(64, tile=32, compiled=True), **fields)
            tiny.gradient(learner, tiny.rows("reward", [30]))
        model_layers._compiled.cache_clear()
        torch.compiler.reset()
        assert learner.network.plan.compiled
        return len(made)

    assert graphs(1) == graphs(3) > 0
