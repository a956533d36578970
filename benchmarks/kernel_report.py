"""Compile the Triton kernels as a job would launch them, with no card, and say what the compiler made.

    python benchmarks/kernel_report.py sm_89 llama3-8b "gemma2-2b quantize=fp8 lora_rank=32"
    python benchmarks/kernel_report.py sm_90 "llama3-8b head_dim=64 attention=triton-2 only=attention"

A case is a shape from workbench.py and then settings. Each names a field of the Job, an operation (to choose its
candidate), or else a field of the model's config; `only` lists words in the names of the kernels to compile, and
`stored` is a checkpoint's form, mxfp4 or fp8. With `decode`, it is a decoding step of that many sequences.
The engine's own step runs on `meta`, so constants, alignments and
launch options are the real ones. With an empty TRITON_CACHE_DIR the seconds are those of a first run, and
TRITON_DUMP_PTXAS_LOG=1 shows the assembler's remarks.
"""

import argparse
import json
import re
import resource
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
import triton
import yaml
from triton.backends.compiler import GPUTarget
from workbench import SHAPES

from snugtune.engine import optimizer
from snugtune.engine.gradients import Gradients
from snugtune.families.records import can_fuse
from snugtune.model.blueprint import Blueprint
from snugtune.ops import decoding, fast, few_rows, gate_launches, kernels, lora_launches, scans, tiles
from snugtune.ops.candidates import first_choices
from snugtune.planner.generation import Generation
from snugtune.planner.profile import Profiler
from snugtune.planner.workload import Workload
from snugtune.spec.abilities import Abilities, amd, nvidia
from snugtune.spec.job import Job
from snugtune.spec.kernels import OPERATIONS, PLAIN
from snugtune.spec.plan import Plan
from snugtune.storage.source import Source

ROWS = ((2047,),) * 4 + ((9,),)  # ragged, and enough to fill a card


class Launch(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


class Binary(NamedTuple):
    """What the compiler made of one launch."""

    name: str
    shared: int  # bytes a program
    registers: int
    spilled: int  # bytes a thread
    float64: bool  # whether any instruction works in it
    matmul: bool  # whether the kernel has a `tl.dot`
    stages: int
    in_flight: int  # groups of loads that stay under way while a loop computes, in the loop with the fewest
    seconds: float  # of CPU time


@dataclass(frozen=True)
class AbsentCard:
    """Stands in for Triton's driver. Its architecture is a name such as sm_89 or gfx942."""

    architecture: str

    @property
    def abilities(self) -> Abilities:
        target = self.get_current_target()
        return nvidia(*divmod(target.arch, 10)) if target.backend == "cuda" else amd(target.arch)

    def get_current_target(self) -> GPUTarget:
        if self.architecture.startswith("sm_"):
            return GPUTarget("cuda", int(self.architecture.removeprefix("sm_")), 32)
        return GPUTarget("hip", self.architecture, 64 if self.architecture.startswith("gfx9") else 32)

    def get_current_device(self) -> str:
        return self.architecture  # Triton keeps a cache for each device

    def get_current_stream(self, device: str) -> int:
        return 0


class _Forgetful(dict[Any, Any]):
    """The tracer remembers operators' results, and would then skip their launches."""

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


@contextmanager
def _recording() -> Iterator[list[Launch]]:
    found: list[Launch] = []

    def launch(name: str, grid: tuple[int, ...], *arguments: Any, work: Any = None, **constants: Any) -> None:
        found.append(Launch(name, arguments, constants))

    with ExitStack() as stack:
        for module in (fast, gate_launches, lora_launches, tiles, scans, optimizer, decoding, few_rows):
            stack.enter_context(patch.object(module, "launch", launch))
        for operator in (tiles.attend, tiles._attend_backward):  # on `meta` these would launch nothing
            stack.enter_context(patch.object(operator, "_abstract_fn", operator._init_fn))
        yield found


def launches(case: str, abilities: Abilities) -> list[Launch]:
    """Those of one training pass, one step of any delta rule, and one of the optimizer; or of a decoding step."""
    shape, *words = case.split()
    settings = {name: yaml.safe_load(value) for name, value in (word.split("=") for word in words)}
    only = settings.pop("only", "").split(",")
    sequences = settings.pop("decode", 0)
    if stored := settings.pop("stored", None):
        settings["quantization_config"] = {"quant_method": stored, "weight_block_size": [128, 128]}
    chosen = {name: settings.pop(name) for name in OPERATIONS if name in settings}
    job = Job(model=shape, **{name: settings.pop(name) for name in Job.model_fields if name in settings}).filled("sft")
    config = transformers.AutoConfig.for_model(**SHAPES[shape] | {"num_hidden_layers": 2} | settings)
    automatic = torch.bfloat16 if abilities.bfloat16 else torch.float16
    dtype = automatic if job.dtype == "auto" else getattr(torch, job.dtype)
    blueprint = Blueprint(job, Source(shape, config), dtype, fused=can_fuse(config))
    # Without the libraries' attention, ours takes every pack.
    choices = replace(first_choices(abilities, dtype), row_attention=PLAIN, even_attention=PLAIN, **chosen)
    choices = choices if sequences else choices.using("few_rows", PLAIN)
    profiler = Profiler(blueprint, abilities, choices)
    profiler._outputs = _Forgetful()
    if sequences:
        copies = min(8, sequences)
        workload = Workload(((500,),), 500, sequences // copies, 1, new_tokens=500, copies=copies)
        generation = Generation(profiler, workload)
        with _recording() as found:
            generation.work(sequences)
        return [each for each in found if any(word in each.name for word in only)]
    with _recording() as found:
        profiler.profile(ROWS, Plan(chunk=4096), True)
        for heads in {mixer.heads for layer in profiler.network.skeleton.layers for mixer in layer.mixers} - {None}:
            state, qkv, gates = (
                torch.empty(1, *shape, device="meta") for shape in (heads[1:], [heads.width], heads[1:2])
            )
            scans.step(choices, state, qkv.to(dtype), gates, gates, heads)
        weight, device = torch.nn.Parameter(max(profiler.trained.values(), key=torch.numel)), profiler.network.device
        stepper = optimizer.Optimizer({"": weight}, job, device, False)
        stepper.finish(stepper.begin(Gradients([weight], device, False), 0.1, 1.0), kernel=True)
    return [each for each in found if any(word in each.name for word in only)]


def _cpu_seconds() -> float:
    """With those of the assembler, which is a program of its own."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def build(card: AbsentCard, kernel: Any, launch: Launch) -> tuple[Any, float]:
    """Triton's compiled kernel, and the seconds that it took."""
    triton.runtime.driver.set_active(card)
    started = _cpu_seconds()
    return kernel.warmup(*launch.arguments, grid=(1,), **launch.constants), _cpu_seconds() - started


def inspect(name: str, compiled: Any, seconds: float) -> Binary:
    if "cubin" in compiled.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        patterns, float64 = (r"REG:(\d+)", r"STACK:(\d+)"), ".f64" in compiled.asm["ptx"]
    else:
        usage = compiled.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
        float64 = bool(re.search(r"\bv_\w+_f64", usage))
    registers, spilled = (int(re.findall(pattern, usage)[0]) for pattern in patterns)
    loops = compiled.asm["ttgir"].split("scf.for")[1:]
    waits = (re.search(r"async_wait.*num = (\d+)", loop.partition("scf.yield")[0]) for loop in loops)
    in_flight = min((int(wait[1]) for wait in waits if wait), default=0)
    facts, matmul = compiled.metadata, "tt.dot " in compiled.asm["ttir"]
    return Binary(name, facts.shared, registers, spilled, float64, matmul, facts.num_stages, in_flight, seconds)


def binaries(card: AbsentCard, cases: list[str]) -> Iterator[tuple[str, Binary]]:
    """Each one once, with the first case that needs it."""
    seen = set()
    for case in cases:
        for launch in launches(case, card.abilities):
            compiled, seconds = build(card, kernels._kernel(launch.name), launch)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                yield case, inspect(launch.name, compiled, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architecture", help="such as sm_89 or gfx942")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each kernel")
    options = parser.parse_args()
    card, last = AbsentCard(options.architecture), None
    for case, binary in binaries(card, options.cases):
        if options.json:
            print(json.dumps({"case": case} | binary._asdict()))
            continue
        if case != last:
            print(last := case)
        print(
            f"  {binary.name:27} {binary.shared / 1024:5.1f} of {card.abilities.shared_memory // 1024} KiB, "
            f"{binary.registers:3} registers, {binary.spilled:4} bytes spilled, "
            f"{binary.in_flight} loads ahead, {binary.seconds:5.2f} s{', float64' * binary.float64}",
            flush=True,
        )


if __name__ == "__main__":
    main()
