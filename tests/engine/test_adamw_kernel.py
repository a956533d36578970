"""The one-pass optimizer against torch's AdamW and bitsandbytes' 8-bit one."""

import pytest
import tiny
import torch
from bitsandbytes.functional import create_dynamic_map
from torch import nn

from snugtune.engine.gradients import Gradients
from snugtune.engine.optimizer import Optimizer
from snugtune.spec.job import Job

SHAPE, RATE = (70, 130), 1e-3


def stepped(device, dtype, kernels, optimizer="adamw", on_host=False, steps=6):
    """The change in a weight, and the optimizer that made it."""
    generator = torch.Generator().manual_seed(0)
    start = (0.02 * torch.randn(SHAPE, generator=generator)).to(torch.bfloat16).half()
    weight = nn.Parameter(start.to(device.torch, dtype, copy=True))
    gradients = Gradients([weight], device, False)
    made = Optimizer({"w": weight}, Job(model="m", optimizer=optimizer, weight_decay=0.5), device, on_host)
    for _ in range(steps):
        gradients.sums[0].copy_(torch.randn(SHAPE, generator=generator) * torch.logspace(-1, 0, SHAPE[1]))
        made.finish(made.begin(gradients, RATE, 3.0), kernels)
    device.release()
    return weight.detach().float().cpu() - start, made


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_it_is_as_near_to_float32_adamw_as_the_plain_one_and_unbiased(optimizer, dtype, triton):
    exact = stepped(triton[0], torch.float32, False)[0]
    found, plain = (stepped(triton[0], dtype, kernels, optimizer)[0] for kernels in (True, False))
    assert tiny.distance(found, exact) < 1.1 * tiny.distance(plain, exact) < 0.1
    assert float((found * exact).sum() / exact.square().sum()) == pytest.approx(1, abs=0.005)


def test_its_bytes_are_all_but_the_nearest_in_bitsandbytes_code(triton):
    exact = stepped(triton[0], torch.float32, False, steps=1)[1].state()
    state = stepped(triton[0], torch.bfloat16, True, "adamw_8bit", steps=1)[1].state()
    for moment, scale, signed in (("w.first", "w.scale1", True), ("w.second", "w.scale2", False)):
        code, shares = create_dynamic_map(signed), (exact[moment] / state[scale].repeat_interleave(256)[:9100]).cpu()
        apart = (state[moment].cpu() - (shares[:, None] - code).abs().argmin(1)).abs()
        assert shares.abs().max() == pytest.approx(1) and apart.max() <= 1 and apart.float().mean() < 0.03


def test_state_in_host_memory_takes_exactly_the_same_steps(triton):
    assert torch.equal(*(stepped(*triton, True, "adamw_8bit", on_host)[0] for on_host in (False, True)))
