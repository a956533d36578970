"""The simulated card: each of its checks fires, its arithmetic is torch's, and it catches faults in the product."""

import os
import signal
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import simcard
import tiny
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from snugtune.ops.device import Cuda, Device, Transfer
from snugtune.rollout.decoder import Decoder
from snugtune.rollout.sampler import Sampling, sample
from snugtune.spec.errors import TrainingStopped
from snugtune.spec.plan import Plan

pytestmark = pytest.mark.simulated
MiB = 2**20
RACE = """
import torch
x = torch.ones(2, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    x + 1
"""


@pytest.fixture
def samples():
    return pytest.importorskip("simcard.samples")


def noise(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to("cuda", dtype)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def assert_noticed(words):
    torch.cuda.synchronize()
    assert simcard.faults and all(words in fault for fault in simcard.faults)
    simcard.faults.clear()


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            return graph, work()
        finally:
            graph.capture_end()


# The device


def test_a_backward_pass_gives_the_cpus_gradient():
    layer, x = torch.nn.Linear(8, 3), torch.randn(4, 8)
    (expected,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
    layer.cuda()(x.cuda()).square().sum().backward()
    assert layer.weight.grad.is_cuda and tiny.distance(layer.weight.grad, expected) < 1e-6


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(8), "same device"),
        (lambda x: torch.ones(8)[x.long()], "same device"),
        (lambda x: x.numpy(), "cuda"),
        (lambda x: x.normal_(generator=torch.Generator()), "for generator"),
        (lambda x: x.new_empty(2**36), "out of memory"),
        (lambda x: captured(lambda: x.sum().item()), "capturing"),
        (lambda x: captured(x.cpu), "capturing"),
        (lambda x: x[None] @ x[:, None].half(), "same dtype"),
    ],
)
def test_it_refuses_what_a_card_refuses(mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(8, device="cuda"))


def test_unwritten_memory_and_a_copy_in_flight_read_as_nan():
    host = torch.zeros(4, pin_memory=True).copy_(torch.ones(4, device="cuda"), non_blocking=True)
    assert host.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert host.tolist() == [1] * 4 and torch.empty(4, device="cuda").isnan().all()


def test_changing_pinned_memory_in_flight_is_a_fault():
    host = torch.zeros(4, pin_memory=True)
    host.to("cuda", non_blocking=True)
    host += 1
    assert_noticed("changed pinned memory")
    host.copy_(torch.ones(4, device="cuda"), non_blocking=True).zero_()
    assert_noticed("wrote to pinned memory")


def test_streams_race_unless_one_waits():
    side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x + 1
    assert not simcard.faults
    del x  # Its block is reused at once, though the side stream may still be reading it.
    torch.ones(4, device="cuda")
    assert_noticed("race")


def test_a_graph_runs_only_when_replayed_and_must_not_outlive_its_memory():
    held = [torch.ones(3, device="cuda")]
    graph, result = captured(lambda: held[0].mul_(2) + 1)
    assert held[0].tolist() == [1] * 3
    held[0].fill_(5)
    graph.replay()
    assert result.tolist() == [11] * 3 and not simcard.faults
    held.clear()
    graph.replay()
    assert_noticed("was freed")


def test_chosen_allocations_fail_and_memory_is_given_back(simulate):
    simulate("t4", memory=1024 * MiB)
    memory, failed = simcard.memory, []
    used, pinned, (free, total) = memory.used, memory.pinned, torch.cuda.mem_get_info()
    assert total == 1024 * MiB and 100 * MiB < total - free - used < 700 * MiB
    with simcard.failing(2, 4, 6):
        for number in range(1, 6):
            try:
                torch.empty(MiB, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError:
                failed.append(number)
    torch.ones(9, pin_memory=True).to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert failed == [2, 4]
    assert (memory.used, memory.peak, memory.pinned, memory.cached) == (used, used + MiB, pinned, 0)


def test_events_give_a_time_once_the_host_has_waited():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.ones(4, device="cuda")
    end.record()
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_cards_can_be_switched_and_hidden(simulate):
    simulate("mi300x")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    assert torch.version.hip and torch.cuda.get_device_properties(0).gcnArchName.startswith("gfx942")
    with simcard.absent():
        assert not torch.cuda.is_available() and not torch.version.hip
    assert torch.cuda.get_device_capability() == (9, 4) and simcard.allocator_settings == ["expandable_segments:True"]
    simulate("h100x2")
    assert torch.cuda.device_count() == 2 and not torch.version.hip and not simcard.allocator_settings


# Library kernels


def test_a_product_can_be_written_into_a_column_slice():
    a, b, out = noise(5, 16), noise(16, 8), torch.zeros(5, 24, device="cuda", dtype=torch.bfloat16)
    torch.mm(a, b, out=out[:, 8:16])
    assert torch.equal(out.cpu(), torch.nn.functional.pad((a.cpu().float() @ b.cpu().float()).bfloat16(), (8, 8)))


@pytest.mark.parametrize(
    ("card", "dtype", "syncs"), [("h100", torch.bfloat16, 0), ("h100", torch.float16, 1), ("a100", torch.bfloat16, 1)]
)
def test_a_grouped_product_waits_except_on_hopper_in_bfloat16(card, dtype, syncs, simulate):
    a, b, ends = noise(8, 16, dtype=dtype), noise(2, 16, 8, dtype=dtype), torch.tensor([3, 8]).int().cuda()
    simulate(card)
    found = torch._grouped_mm(a, b, ends)
    assert simcard.counts["syncs"] == syncs
    assert tiny.distance(found, torch.cat([a[:3] @ b[0], a[3:] @ b[1]])) < 0.01


@pytest.mark.parametrize(
    ("card", "kernel"), [("t4", "efficient"), ("rtx4090", "flash"), ("h100", "cudnn"), ("mi300x", "flash")]
)
def test_attention_takes_the_cards_kernel(card, kernel, simulate):
    simulate(card)
    q = noise(1, 2, 9, 16, dtype=torch.float16)
    assert tiny.distance(sdpa(q, q, q), sdpa(*[q.cpu().float()] * 3)) < 1e-3 and simcard.counts[f"sdpa: {kernel}"] == 1
    refusal = pytest.raises(RuntimeError, match="No available kernel") if card in ("t4", "mi300x") else nullcontext()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), refusal:
        sdpa(q, q, q)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        sdpa(q, q, q, noise(9, 9, dtype=torch.float16))
    assert simcard.counts["sdpa: mask copied to align it"] == 1


def packed_attention(q, k, v, window=(-1, 0), dtype=torch.int32):
    starts = torch.tensor([0, 7, 40], dtype=dtype, device="cuda")
    return varlen_attn(q, k, v, starts, starts, 33, 33, window_size=window, enable_gqa=True)


@pytest.mark.parametrize(("left", "right"), [(-1, 0), (4, 0), (-1, -1), (3, 3)])
def test_packed_attention_equals_the_formula(left, right):
    given = [x.requires_grad_() for x in (noise(40, 4, 24), noise(40, 2, 24), noise(40, 2, 24).flip(0))]
    exact = [x.detach().cpu().float().requires_grad_() for x in given]
    at = torch.arange(40)
    seen, ahead = (at < 7) == (at < 7)[:, None], at - at[:, None]
    seen &= ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    expected = sdpa(*(x.transpose(0, 1) for x in exact), seen, enable_gqa=True).transpose(0, 1)
    found, grad = packed_attention(*given, (left, right)), noise(40, 4, 24).flip(2)
    ours, theirs = torch.autograd.grad(found, given, grad), torch.autograd.grad(expected, exact, grad.cpu().float())
    assert max(map(tiny.distance, (found, *ours), (expected, *theirs))) < 0.01


@pytest.mark.parametrize(
    ("card", "size", "dtype", "starts", "message"),
    [
        ("t4", 16, torch.float16, torch.int32, "Ampere"),
        ("h100", 16, torch.float32, torch.int32, "fp16 and bf16"),
        ("h100", 20, torch.float16, torch.int32, "multiple of 8"),
        ("h100", 264, torch.float16, torch.int32, "up to 256"),
        ("h100", 16, torch.float16, torch.int64, "int32"),
    ],
)
def test_packed_attention_has_flash_attentions_limits(card, size, dtype, starts, message, simulate):
    simulate(card)
    with pytest.raises(RuntimeError, match=message):
        packed_attention(*[noise(40, 2, size, dtype=dtype)] * 3, dtype=starts)


# Triton


def converted(samples, x, dtype):
    out = torch.empty(len(x), dtype=dtype, device="cuda")
    samples.convert[(-(-len(x) // 1024),)](x.cuda(), out, len(x), BLOCK=1024)
    return out.cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_kernels_round_as_torch_does(dtype, samples):
    # These are all the values with 11 bits of mantissa, which include every tie, and the neighbours of each.
    bits = (torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12)[:, None] + torch.tensor([-1, 0, 1]).int()
    x, largest = bits.flatten().view(torch.float32), torch.finfo(dtype).max
    expected = (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype)  # A card's FP8 saturates.
    for found in (converted(samples, x, dtype).float(), converted(samples, expected, torch.float32)):
        torch.testing.assert_close(found, expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_arithmetic_rounds_each_step_and_a_dot_sums_in_float32(dtype, samples):
    a, b = noise(2, 64, 64, dtype=dtype)
    out, product = torch.empty_like(a[0]), torch.empty(64, 64, device="cuda")
    samples.arithmetic[(1,)](a, b, out, 50, BLOCK=64)
    samples.matmul[(1,)](a, b, product, SIDE=64)
    x, y = a[0].cpu().index_fill(0, torch.arange(50, 64), 1.7), b[0].cpu()
    assert torch.equal(out.cpu(), torch.where(x > y, x * y + x, x - y))
    assert tiny.distance(product, a.cpu().double() @ b.cpu().double().T) < 1e-6


def test_programs_that_loop_differently_each_run_once(samples):
    totals = torch.zeros(5, dtype=torch.int32, device="cuda")
    samples.count_up[(5,)](totals, torch.tensor([3, 0, 5, 3, 2], device="cuda"))
    assert totals.tolist() == [4, 1, 11, 4, 2]


def test_kernels_are_refused_as_on_a_card(samples, simulate):
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="illegal memory access"):
        samples.convert[(1,)](x, x, 5, BLOCK=8)
    with pytest.raises(ValueError, match="cpu tensor"):
        samples.convert[(1,)](x.cpu(), x, 4, BLOCK=8)
    simulate("a100")
    with pytest.raises(samples.triton.CompilationError, match="fp8e4nv"):
        converted(samples, x, torch.float8_e4m3fn)


def test_launches_are_listed_and_can_race(samples):
    assert samples.multiples_of_one() == [[2, 2], [3, 3]]
    assert simcard.launches == [("samples.multiples", {"unused": None, "BLOCK": 1})]
    x, out = torch.ones(4, device="cuda"), torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        samples.convert[(1,)](x, out, 4, BLOCK=4)
    out.sum()
    assert_noticed("race")


# Planted faults and child processes


@pytest.mark.parametrize(
    ("fault", "output", "expected"),
    [
        (0, None, [[0, 0], [0, 0]]),
        (-1, 0, [[-2, -2], [3, 3]]),
        (1.5, 1, [[2, 2], [4.5, 4.5]]),
        ("last tile", None, [[2, 0], [3, 0]]),
    ],
)
def test_a_planted_fault_changes_what_a_kernel_writes(fault, output, expected, samples):
    with simcard.planted("samples.multiples", fault, output), simcard.planted("samples.convert", "compile"):
        assert samples.multiples_of_one() == expected
        with pytest.raises(samples.triton.CompilationError, match="planted"):
            converted(samples, torch.ones(4), torch.float16)
    assert samples.multiples_of_one() == [[2, 2], [3, 3]]


def library_results(kernel):
    if kernel == "scaled_mm":
        a, scales = noise(32, 32, dtype=torch.float8_e4m3fn), torch.ones(32, 1, device="cuda")
        return [torch._scaled_mm(a, a.T, scales, scales.T, out_dtype=torch.bfloat16)]
    given = [noise(40, 2, 16).roll(shift, 0).requires_grad_() for shift in range(3)]
    out = packed_attention(*given) if kernel == "flash_varlen" else sdpa(*(x.transpose(0, 1)[None] for x in given))
    return [out, *torch.autograd.grad(out, given, noise(*out.shape))]


@pytest.mark.parametrize(
    ("kernel", "output"),
    [("scaled_mm", 0), ("flash_varlen", 0), ("flash_varlen", 2), ("cudnn_attention", 0), ("cudnn_attention", 3)],
)
def test_a_planted_fault_changes_a_library_kernels_result(kernel, output, simulate):
    simulate("h100")
    sound = library_results(kernel)
    with simcard.planted(kernel, -1, output):
        flipped = library_results(kernel)
    with simcard.planted(kernel, "last tile", output):
        cut = library_results(kernel)
    assert torch.equal(flipped[output], -sound[output]) and 0.1 < tiny.distance(cut[output], sound[output]) < 0.9
    assert all(map(torch.equal, flipped[:output], sound[:output]))


def test_a_child_has_the_same_card_and_planted_faults_and_reports_its_own(samples, simulate):
    simulate("rtx4090", memory=2048 * MiB)
    code = f"""{RACE}
import os
from simcard import samples
print(torch.cuda.get_device_capability(), torch.cuda.mem_get_info()[1], os.environ["TRITON_INTERPRET"])
print(samples.multiples_of_one(), flush=True)
samples.convert[(1,)](x, x, 2, BLOCK=2)
"""
    with simcard.planted("samples.multiples", -1), simcard.planted("samples.convert", "crash"):
        child = python("-c", code)
    assert child.stdout.splitlines() == [f"(8, 9) {2**31} 1", "[[-2.0, -2.0], [-3.0, -3.0]]"], child.stderr
    assert child.returncode == -signal.SIGSEGV
    assert_noticed("race")


def test_the_command_fails_on_a_fault_or_an_unknown_card():
    raced, misnamed = (python("-m", "simcard", card, "-c", RACE) for card in ("t4", "t5"))
    assert raced.returncode == 1 and "noticed faults:\n  race" in raced.stderr
    assert misnamed.returncode == 2 and 'no simulated card named "t5"' in misnamed.stderr


def test_two_cards_add_their_tensors(tmp_path, simulate):
    simulate("h100x2")
    code = f"""
import sys, torch, torch.distributed as dist
dist.init_process_group("cpu:gloo,cuda:nccl", "file://{tmp_path}/store", world_size=2, rank=int(sys.argv[1]))
x = torch.full((2,), 1.0 + dist.get_rank(), device="cuda")
dist.all_reduce(x)
print(x.tolist())
dist.destroy_process_group()
"""
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    workers = [subprocess.Popen([sys.executable, "-c", code, rank], **options) for rank in "01"]
    try:
        assert [worker.communicate(timeout=120)[0] for worker in workers] == ["[3.0, 3.0]\n"] * 2
    finally:
        for worker in workers:
            worker.kill()


# Faults in the product


def train_from_host_memory(model, device):
    plan = Plan(130, 16, 3, 2, 2, 64, False, True, True)
    learner = tiny.learner(model, "sft", plan, device, tune="full", dtype="float16")
    for _ in range(2):
        learner.apply(learner.gradient(tiny.rows("sft", (12, 31)))["grad_norm"], 1e-3)
    device.release()
    if not all(tensor.isfinite().all() for tensor in learner.optimizer.state().values() if not tensor.is_cuda):
        raise RuntimeError("the host read NaN")


def decode(model, device):
    learner = tiny.learner(model, "sft", Plan(kernels=True), device)
    sample(learner.network, [np.arange(5, 12)], Sampling(5, (), 1.0), learner.runner)


def forgetful_forward(decoder, forward=Decoder._forward):
    out = forward(decoder)
    if torch.cuda.is_current_stream_capturing():
        decoder.adapters = {}
    return out


MUTANTS = {
    "unbroken training": (train_from_host_memory, None, None),
    "unbroken decoding": (decode, None, None),
    "the side stream does not wait": (train_from_host_memory, (torch.cuda.Stream, "wait_stream", lambda *_: 0), "race"),
    "a transfer is not waited for": (train_from_host_memory, (Transfer, "wait", lambda self: self.copies), "race"),
    "release does not wait": (train_from_host_memory, (Cuda, "release", lambda self: None), "read NaN"),
    "a CPU generator": (train_from_host_memory, (Device, "generator", lambda *_: torch.Generator()), "RNG state"),
    "put stays on the host": (train_from_host_memory, (Cuda, "put", lambda _, x: torch.from_numpy(x)), "same device"),
    "a graph outlives its adapters": (decode, (Decoder, "_forward", forgetful_forward), "was freed"),
}


@pytest.mark.parametrize(("work", "change", "sign"), MUTANTS.values(), ids=MUTANTS)
def test_faults_in_the_products_synchronisation_are_caught(work, change, sign, simulate, tiny_model, monkeypatch):
    simulate("t4")
    if change:
        monkeypatch.setattr(*change)
    errors = []
    try:
        work(tiny_model(), tiny.card())
    except (RuntimeError, TrainingStopped) as error:
        errors.append(str(error))
    torch.cuda.synchronize()
    noticed = [*errors, *simcard.faults]
    simcard.faults.clear()
    assert any(sign in each for each in noticed) if sign else not noticed, noticed
