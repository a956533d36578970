from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

import snugtune
from snugtune.engine.runner import Runner
from snugtune.model.blueprint import Blueprint
from snugtune.ops.candidates import first_choices
from snugtune.planner.generation import Generation
from snugtune.planner.profile import Profiler
from snugtune.planner.tracer import Tracer
from snugtune.planner.workload import Workload
from snugtune.rollout.sampler import Sampling, sample
from snugtune.spec.abilities import nvidia
from snugtune.spec.job import Job
from snugtune.spec.sizes import GiB
from snugtune.storage.source import Source

LENGTHS = st.integers(1, 500)


@given(prompt=LENGTHS, new=LENGTHS, rows=st.integers(1, 5), copies=st.integers(1, 9), tokens=st.integers(1, 9000))
def test_the_worst_pass_holds_a_whole_answer_and_fills_the_plan(prompt, new, rows, copies, tokens):
    workload = Workload(((prompt,),) * rows, prompt, rows, 1, new_tokens=new, copies=copies)
    shapes, limit = workload.worst_pass(tokens), max(tokens, prompt + new)
    assert shapes[0][:2] == (prompt, new) and all(1 < len(shape) <= 1 + copies for shape in shapes)
    assert min(limit, workload.tokens) / 2 <= sum(map(sum, shapes)) <= limit
    assert workload.cut_to(64).longest <= 64


@pytest.mark.parametrize(("family", "sequences"), [("llama", 12), ("gemma2", 5), ("falcon", 1)])
def test_the_generate_phase_is_what_sampling_allocates(family, sequences, tiny_model):
    fields = {"max_prompt_length": 60, "max_new_tokens": 8, "batch_size": 3, "group_size": 4, "dtype": "float32"}
    report = snugtune.plan(model=tiny_model(family), task="grpo", **fields)
    generation, plan = report.planning.search.estimator.generation, replace(report.estimate.plan, sequences=sequences)
    network = tiny.network(tiny_model(family), "grpo", plan)
    with Tracer("cpu") as tracer:
        tracer.charge(network.tensors(), "weights")
        sample(network, [np.full(60, 5 + row) for row in range(3)], Sampling(8, (), 1.0), Runner(network), copies=4)
    measured, planned = (
        tracer.peak - tracer.held["weights"],
        generation.cache_bytes(sequences) + generation.working(plan),
    )
    assert 0.95 * measured <= planned <= (1.3 if sequences > 5 else 3) * measured  # few sequences prefill fewer prompts


@pytest.fixture(scope="module")
def user_a(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama3-8b")
    shape = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    LlamaConfig(vocab_size=128256, **shape).save_pretrained(folder)
    lengths = {"max_prompt_length": 2048, "max_new_tokens": 2560, "batch_size": 16}
    return snugtune.plan(model=folder, task="ppo", quantize="nf4", gpu="t4", host_memory="12GiB", **lengths)


def test_user_a_fits_a_t4_with_its_cache(user_a):
    cache = user_a.settings["sequences"] * 4608 * 32 * 2 * 8 * 128 * 2  # tokens, layers, keys and values, heads, size
    assert user_a.fits and user_a.settings["sequences"] >= 8 and user_a.settings["tokens"] >= 4608
    assert user_a.parts["weights"] + cache < user_a.phases["generate"] <= user_a.peak_bytes < 15 * GiB
    assert sum(user_a.parts.values()) == user_a.peak_bytes


def test_each_step_down_has_fewer_sequences_until_there_is_one(user_a):
    plan, search = user_a.estimate.plan, user_a.planning.search
    while plan.sequences > 1:
        smaller = search.below(plan, user_a.planning.budget).plan
        assert smaller.sequences < plan.sequences
        plan = smaller


def llama_3_8b(kind, abilities):
    """With LoRA, and the kernels that such a card would try first."""
    shape = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    config, dtype = LlamaConfig(vocab_size=128256, **shape), torch.bfloat16 if abilities.bfloat16 else torch.float16
    job = Job(model="llama3-8b", quantize=kind).filled("sft")
    blueprint = Blueprint(job, Source("llama3-8b", config), dtype, fused=True)
    return Profiler(blueprint, abilities, first_choices(abilities, dtype))


@pytest.mark.parametrize(("capability", "counts"), [((9, 0), (1, 16, 64)), ((8, 6), (64,)), ((7, 5), (1, 16))])
@pytest.mark.parametrize(("kind", "size"), [("none", 2), ("nf4", 1 / 2 + 4 / 64), ("fp8", 1)])
def test_a_step_moves_little_more_than_its_weights_and_live_cache(kind, size, capability, counts):
    profiler = llama_3_8b(kind, nvidia(*capability))
    weights = 32 * size * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 2 * 128256 * 4096
    for sequences in counts:
        copies = min(8, sequences)
        workload = Workload(((512,),), 512, sequences // copies, 1, new_tokens=512, copies=copies)
        live = (workload.rows * 512 + sequences * 256) * 32 * 2 * 8 * 128 * 2  # half way through the answers
        moved = Generation(profiler, workload).work(sequences).work[:, 2].sum()
        assert 1 < moved / (weights + live) <= 1.3


def test_a_group_is_planned_with_one_copy_of_its_prompt():
    workload = Workload(((2000,),), 2000, 8, 1, new_tokens=200, copies=8)
    generation, token = Generation(llama_3_8b("none", nvidia(9, 0)), workload), 32 * 2 * 8 * 128 * 2
    assert generation.cache_bytes(64) == (8 * 2000 + 64 * 200) * token
    assert generation.cache_bytes(16) == (4 * 2000 + 17 * 200) * token  # with stragglers' prompts and a spare slot
