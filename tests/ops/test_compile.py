"""Every Triton kernel, compiled for cards that need not be here. The interpreter takes code that the compiler refuses,
and knows nothing of shared memory or registers."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from snugtune.ops import kernels, tilings
from snugtune.ops.candidates import candidates
from snugtune.spec.abilities import amd, nvidia

pytest.importorskip("triton")

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SOURCES = {path.stem: ast.parse(path.read_text()) for path in Path(kernels.__file__).parent.glob("[!_]*.py")}
MOST_SPILLED = 128  # bytes a thread
KERNELS = {
    "fp8_codes": {"quantize.to_8bit", "quantize.transpose", "quantize.merge_scales"},
    "int8_codes": {"quantize.to_8bit", "quantize.transpose"},
    "int8_sums": {"int8.from_sums"},
    "int8_matmul": {"int8.matmul"},
    "unpack": {"quantize.dequantize_4bit", "quantize.dequantize_mxfp4", "quantize.dequantize_8bit"},
    "norm": {"norms.norm", "norms.norm_backward"},
    "rotary": {"norms.rotate", "norms.rotate_backward"},
    "gate": {"gates.gate", "gates.gate_backward"},
    "adapters": {"adapters.join", "adapters.add_grads"},
    "dropout": {"lora.dropout"},
    "lora_down": {"lora.lora_down"},
    "lora_up": {"lora.lora_up"},
    "lora_gate": {"gates.gate", "gates.gate_backward"},
    "lora_grads": {"lora_grads.add"},
    "experts": {"experts.matmul", "experts.outer"},
    "expert_gate": {"experts.gate", "experts.gate_backward"},
    "logprobs": {"logprobs.terms"},
    "adamw": {"adamw.adamw"},
    "attention": {"attention.forward", "attention.backward_queries", "attention.backward_keys", "attention.add_spares"},
}
DECODING_KERNELS = {
    "few_rows": {"few_rows.linear", "few_rows.grouped", "few_rows.round_rows"},
    "decode_attention": {"decoding.attend", "decoding.merge"},
}
_DELTA = ("prepare", "forward", "backward_states", "backward_pairs", "backward_queries", "backward_keys")
HYBRID_KERNELS = {
    "per_head": {"heads.forward", "heads.backward"},
    "convolution": {"convolution.forward", "convolution.backward"},
    "delta_rule": {f"delta.{name}" for name in _DELTA},
    "delta_step": {"delta.step"},
}
# No other operation has a `tl.dot`.
MATMULS = {"lora_down", "lora_up", "lora_gate", "lora_grads", "experts", "attention", "int8_matmul"}

# Cases are written as benchmarks/kernel_report.py reads them. The models are named by the size of their heads.
HEADS_64 = "smollm2-135m"
HEADS_96 = (  # Phi-3-mini
    "llama3-8b model_type=phi3 hidden_size=3072 intermediate_size=8192 num_key_value_heads=32 vocab_size=32064 "
    "sliding_window=2047"
)
HEADS_128 = "llama3-8b"
HEADS_128_NORMED = "qwen3-0.6b"
HEADS_128_WINDOWED = "mistral-7b sliding_window=1024"
HEADS_256 = "gemma2-2b num_hidden_layers=1 sliding_window=1024"  # with both soft caps

NF4_DROPOUT = "quantize=nf4 lora_dropout=0.1"
EVERY_WEIGHT = "tune=full optimizer=adamw_8bit"
FP8 = f"{HEADS_128} quantize=fp8 lora_rank=32 only=quantize,gates,norms.norm"
INT8 = (
    f"{HEADS_128} quantize=int8 only=int8,to_8bit,transpose,norms.norm",
    f"{HEADS_64} quantize=int8 int8_matmul=int_mm only=int8",
    "qwen3-moe num_hidden_layers=1 quantize=int8 only=dequantize_8bit",
)
MIXTURE = (
    "qwen3-moe num_hidden_layers=1 stored=mxfp4 only=experts,mxfp4",
    "qwen3-moe num_hidden_layers=1 stored=fp8 only=dequantize_8bit",
)
# What plain LoRA leaves out. `lora.dropout` serves a card with matmuls only once their kernels have been given up.
REST = (
    f"{HEADS_64} {NF4_DROPOUT} lora_rank=32 lora_down=plain lora_up=plain only=dequantize,drop,gates,add_grads",
    f"{HEADS_128_NORMED} {EVERY_WEIGHT} only=adamw,rotate",
    *INT8,
    *MIXTURE,
)
DROPOUT = f"{HEADS_96} lora_dropout=0.1 lora_targets=qkv_proj only=lora"
THREE_MASKS = "lora_dropout=0.1 lora_rank=32 lora_targets=q_proj,k_proj,v_proj"  # the most that one kernel draws


def alternatives(operation, model, only, names=("triton-2",)):
    return [f"{model} {operation}={name} only={only}" for name in names]


def attention_alternatives(*models, names=("triton-2", "triton-3")):
    return [case for model in models for case in alternatives("attention", model, "attention", names)]


# The cards without warpgroups share their tilings, and all but sm_80 have the least shared memory of that class.
CASES = {
    "sm_75": [
        f"{HEADS_128} {NF4_DROPOUT} vocab_size=128259",
        f"{HEADS_256} {EVERY_WEIGHT}",
        f"{HEADS_128_NORMED} {NF4_DROPOUT} dtype=float32",
        f"{HEADS_128_NORMED} tune=full only=adamw",
        *alternatives("gate", HEADS_128, "gates"),
        *INT8,
        *MIXTURE,
    ],
    "sm_80": [f"{HEADS_96} dtype=float16", DROPOUT, *REST],
    "sm_86": [f"{HEADS_64} vocab_size=49155", DROPOUT, *REST, *attention_alternatives(HEADS_64)],
    "sm_89": [
        HEADS_128,
        FP8,
        f"{HEADS_128} {THREE_MASKS} only=lora",
        *REST,
        *attention_alternatives(HEADS_128_WINDOWED),
        *alternatives("lora_gate", f"{HEADS_128} lora_rank=32", "gates"),
        *alternatives("lora_up", HEADS_128, "lora_up"),
        *alternatives("int8_matmul", f"{HEADS_64} quantize=int8", "int8", ("triton-2", "triton-3")),
    ],
    "sm_90": [
        HEADS_128,
        FP8,
        f"{HEADS_64} {THREE_MASKS} only=lora,attention",
        f"{HEADS_256} only=attention",
        *REST,
        *attention_alternatives(HEADS_64, HEADS_128, HEADS_256),
        *alternatives("lora_gate", f"{HEADS_128} lora_rank=32", "gates"),
        *alternatives("lora_up", HEADS_128, "lora_up"),
        *alternatives("int8_matmul", f"{HEADS_64} quantize=int8", "int8"),
        *alternatives("lora_grads", f"{HEADS_96} lora_rank=80", "lora_grads"),
    ],
    "sm_120": [HEADS_256, FP8, DROPOUT, *REST, *attention_alternatives(HEADS_256)],
    "gfx942": [
        HEADS_128,
        DROPOUT,
        *REST,
        f"{HEADS_256} only=attention",
        *attention_alternatives(HEADS_256, names=["triton-2"]),
    ],
}


def abilities_of(architecture):
    return nvidia(*divmod(int(architecture[3:]), 10)) if architecture.startswith("sm_") else amd(architecture)


def compiled(*command):
    """In a process of its own, since Triton is either an interpreter or a compiler from its import on."""
    path = os.pathsep.join(filter(None, [str(BENCHMARKS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
    done = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def faults(binary, abilities):
    """An alternative may spill, since a card takes it only after finding it faster."""
    found = {
        "shared memory": binary["shared"] > abilities.shared_memory,
        "float64": binary["float64"],
        "spills": binary["spilled"] > MOST_SPILLED and "=triton-" not in binary["case"],
    }
    return [fault for fault, present in found.items() if present]


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in ("sm_80", "sm_86", "sm_120"))) for name in CASES],
)
def test_every_kernel_that_a_card_would_use_compiles_well(architecture):
    abilities = abilities_of(architecture)
    binaries = compiled(BENCHMARKS / "kernel_report.py", "--json", architecture, *CASES[architecture])
    assert not [(found, binary) for binary in binaries if (found := faults(binary, abilities))]

    offers = candidates(abilities, torch.float16)
    used = {
        (name, operation in MATMULS and name != "attention.add_spares")
        for operation, names in KERNELS.items()
        for name in names
        if "triton" in offers[operation]
    }
    assert {(binary["name"], binary["matmul"]) for binary in binaries} == used
    if architecture.startswith("sm_"):  # with three stages, the next tile is on its way while this one is multiplied
        deep = [each for each in binaries if each["name"].startswith("attention") and each["matmul"]]
        assert not [binary for binary in deep if binary["stages"] > 2 and not binary["in_flight"]]


@pytest.mark.parametrize(
    "architecture", [name if name == "sm_90" else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES]
)
def test_the_kernels_of_qwen_3_5_and_gemma_4_compile_well(architecture):
    abilities = abilities_of(architecture)
    qwen = "qwen3.5-9b layer_types=[linear_attention,full_attention]"
    cases = [f"{qwen} tune=full only=delta,convolution,heads"]
    if architecture == "sm_90":
        cases.append(
            "gemma4-e4b num_hidden_layers=1 num_kv_shared_layers=0 layer_types=[full_attention] only=attention"
        )
    binaries = compiled(BENCHMARKS / "kernel_report.py", "--json", architecture, *cases)
    assert not [(found, binary) for binary in binaries if (found := faults(binary, abilities))]
    offers = candidates(abilities, torch.float16)
    used = set().union(*(names for operation, names in HYBRID_KERNELS.items() if "triton" in offers[operation]))
    assert {binary["name"] for binary in binaries} >= used


@pytest.mark.parametrize(
    "architecture",
    [name if name in ("sm_75", "sm_89") else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES],
)
def test_the_kernels_of_a_decoding_step_compile_well(architecture):
    mixture = "qwen3-moe num_hidden_layers=1 only=few_rows"
    unused = {"few_rows.round_rows"} if abilities_of(architecture).fp8 else set()
    cases = [
        f"{HEADS_128} quantize=nf4 decode=64 only=few_rows,decoding",
        f"{HEADS_128_NORMED} quantize=fp8 decode=16 only=few_rows,decoding",
        f"{HEADS_256} decode=64 only=decoding",
        f"{HEADS_256} dtype=float32 quantize=nf4 decode=8 only=few_rows,decoding",
        f"{mixture} stored=mxfp4 decode=1",
        f"{mixture} stored=fp8 decode=16",
    ]
    binaries = compiled(BENCHMARKS / "kernel_report.py", "--json", architecture, *cases)
    assert not [(found, binary) for binary in binaries if (found := faults(binary, abilities_of(architecture)))]
    assert {binary["name"] for binary in binaries} == set().union(*DECODING_KERNELS.values()) - unused


def test_every_public_kernel_belongs_to_an_operation():
    public = {
        f"{module}.{node.name}"
        for module, tree in SOURCES.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and module != "common"
    }
    assert public == set().union(*KERNELS.values(), *HYBRID_KERNELS.values(), *DECODING_KERNELS.values())
    offers = candidates(nvidia(9, 0), torch.float16)
    assert {*KERNELS, *HYBRID_KERNELS, *DECODING_KERNELS} == {
        operation for operation, names in offers.items() if "triton" in names
    }


@pytest.mark.parametrize("architecture", CASES)
def test_every_head_size_and_rank_has_the_same_candidates(architecture):
    abilities = abilities_of(architecture)
    assert len({tuple(tilings.attention(abilities, size)) for size in tilings.head_sizes(abilities)}) == 1
    assert len({tuple(tilings.lora_gate(abilities, rank)) for rank in range(1, 33)}) == 1


FAULTY = """
import json, torch, triton, triton.language as tl
from kernel_report import AbsentCard, Launch, build, inspect

@triton.jit
def deep(x, steps):
    square, total = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), tl.zeros([64, 64], tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(x + step * 8192 + square), tl.load(x + step * 8192 + 4096 + square), total)
    tl.store(x + square, total)

@triton.jit
def precise(x, steps):
    tl.store(x, tl.sqrt(tl.load(x).to(tl.float64) + steps).to(tl.float32))

@triton.jit
def crowded(x, steps):
    row = tl.load(x + tl.arange(0, 2048)).to(tl.float32)
    for step in range(steps):
        row *= tl.sum(row)
    tl.store(x + tl.arange(0, 2048), row)

x = torch.empty(1, dtype=torch.float16, device="meta")
for kernel, options in ((deep, {"num_stages": 9}), (precise, {}), (crowded, {"num_warps": 1, "maxnreg": 24})):
    binary = inspect(kernel.__name__, *build(AbsentCard("sm_86"), kernel, Launch("", (x, 7), options)))
    print(json.dumps({"case": ""} | binary._asdict()))
"""


def test_each_check_can_fail(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    found = {binary["name"]: faults(binary, nvidia(8, 6)) for binary in compiled(tmp_path / "faulty.py")}
    assert found == {"deep": ["shared memory"], "precise": ["float64"], "crowded": ["spills"]}


def abnormal_numbers(tree):
    """The literals, and the expressions of literals alone, that are outside float32's normal range."""
    limits, arithmetic = torch.finfo(torch.float32), (ast.Constant, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
    for node in ast.walk(tree):
        if isinstance(node, ast.expr) and all(isinstance(part, arithmetic) for part in ast.walk(node)):
            value = eval(ast.unparse(node))
            if isinstance(value, float) and value and not limits.tiny <= abs(value) <= limits.max:
                yield ast.unparse(node)


def test_no_kernel_has_a_number_that_some_versions_of_triton_take_for_float64():
    sample = ast.parse("f(x * 1e-38, 2e-38, 0.0, 1e39, 2**-127, -1e30)")
    assert set(abnormal_numbers(sample)) == {"1e-38", "1e+39", "2 ** (-127)"}
    assert not [(module, number) for module, tree in SOURCES.items() for number in abnormal_numbers(tree)]
