import json
import subprocess
import sys
from itertools import pairwise

import jobs
import pytest
import tiny
import torch

import snugtune
from snugtune import cli
from snugtune.engine import hardware
from snugtune.planner.estimate import Estimator
from snugtune.planner.profile import Profiler
from snugtune.planner.search import Budget
from snugtune.planner.tracer import Tracer
from snugtune.planner.workload import Workload
from snugtune.spec.abilities import CPU
from snugtune.spec.cards import Card
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import GiB

B = {"task": "dpo", "max_length": 4096, "max_prompt_length": 1380, "lora_dropout": 0.05}
C = {"task": "classify", "labels": 7, "max_length": 512, "batch_size": 128, "quantize": "nf4", "lora_rank": 4}
PROMISES = {
    "B": ("gemma-2-2b", B | {"gpu": "a100-40gb", "memory": "10GiB"}),
    "C": ("gemma-2b", C | {"gpu": "a100-40gb", "memory": "10GiB"}),
    "D": ("falcon-7b-instruct", {"gpu": "v100-16gb", "host_memory": "12GiB", "batch_size": 16}),
    "E on 80 GB": ("dictalm2.0", {"tune": "full", "gpu": "a100-80gb", "host_memory": "32GiB"}),
    "E on 24 GB": ("dictalm2.0", {"tune": "full", "gpu": "rtx4090", "host_memory": "120GiB"}),
    "8B in 4 GiB": ("Llama-3.1-8B", {"gpu": "h100", "memory": "4GiB"}),
    "8B, whole context": ("Llama-3.1-8B", {"quantize": "nf4", "max_length": 131072, "gpu": "rtx4090"}),
    "70B": ("Llama-3.1-70B", {"quantize": "nf4", "gpu": "rtx4090"}),
    "E4B on 8 GB": ("gemma-4-E4B", {"gpu": "rtx4090", "memory": "7GiB", "host_memory": "128GiB"}),
    "35B-A3B on 24 GB": ("Qwen3.5-35B-A3B", {"gpu": "rtx4090", "host_memory": "128GiB"}),
    "gpt-oss on 8 GB": ("gpt-oss-20b", {"gpu": "rtx4090", "memory": "8GB", "host_memory": "128GiB"}),
    "a mixture": ("Qwen3-30B-A3B", {"quantize": "nf4", "gpu": "rtx4090"}),
}


def plan(model, **fields):
    return snugtune.plan(**{"model": model, "max_length": 2048, "host_memory": "64GiB"} | fields)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * name.startswith("35B")) for name in PROMISES]
)
def test_the_promised_jobs_fit_without_a_change_to_the_job(name, real_shape):
    model, fields = PROMISES[name]
    report = plan(real_shape(model), **fields)
    assert report.fits and report.peak_bytes <= report.budget_bytes
    assert sum(report.parts.values()) == max(report.phases.values()) == report.peak_bytes
    assert report.settings["dtype"] == ("float16" if name == "D" else "bfloat16")
    assert report.planning.blueprint.job.quantize == fields.get("quantize", "none")


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["Qwen3.5-27B", "gemma-4-31B"])
def test_large_dense_models_fit_24_gb_unquantised(model, real_shape):
    assert plan(real_shape(model), gpu="rtx4090", host_memory="128GiB").fits


@pytest.mark.parametrize(
    ("family", "task", "fields"),
    [
        ("llama", "sft", {}),
        ("llama", "sft", {"quantize": "nf4", "lora_dropout": 0.1}),
        ("gemma2", "dpo", {"tune": "full"}),
        ("falcon", "reward", {}),
        ("bert", "classify", {"tune": "full"}),
    ],
)
def test_the_peak_put_together_from_one_layer_is_that_of_the_whole_real_step(family, task, fields, tiny_model):
    learner = tiny.learner(tiny_model(family, num_hidden_layers=8), task, **fields)
    shapes = ((150, 60, 40), (100, 50, 20)) if task in ("dpo", "reward") else ((250,), (170,))
    examples = [learner.objective.stand_in(shape) for shape in shapes]
    cpu = Card("cpu", GiB, CPU, 1e11, 1e10, 1e10, 0)
    estimator = Estimator(Profiler(learner.network.blueprint, CPU), Workload(shapes, 210, 2, 1), cpu)
    for rung in (Plan(420, 64), Plan(420, 64, 5), Plan(420, 64, 8), Plan(420, 64, 8, tile=100)):
        learner.runner.follow(rung)
        with Tracer("cpu") as tracer:
            learner.gradient(examples)
        estimate = estimator(rung)
        resting = estimate.parts["weights"] + estimate.parts["gradients"] + estimate.parts["optimizer"]
        predicted = estimate.phases["train"] - resting - estimate.parts["overhead"]
        assert predicted == pytest.approx(tracer.peak, rel=0.1), rung


def test_adapters_that_stay_joined_count_in_the_peak_of_a_recomputed_layer(tiny_model):
    learner, shapes = tiny.learner(tiny_model(num_hidden_layers=4), lora_rank=256), ((60,),) * 2
    cpu, plan = Card("cpu", GiB, CPU, 1e11, 1e10, 1e10, 0), Plan(60, 64, recomputed=3)
    learner.runner.follow(plan)
    with Tracer("cpu") as tracer:
        learner.gradient([learner.objective.stand_in(shape) for shape in shapes])
    estimate = Estimator(Profiler(learner.network.blueprint, CPU), Workload(shapes, 60, 2, 1), cpu)(plan)
    resting = sum(estimate.parts[part] for part in ("weights", "gradients", "optimizer", "overhead"))
    assert estimate.phases["train"] - resting == pytest.approx(tracer.peak, rel=0.01)


def test_less_memory_is_never_faster_and_never_over_budget(real_shape):
    search = plan(real_shape("Qwen3-8B"), gpu="a100-80gb").planning.search
    found = {size: search.fastest(Budget(size * GiB, 64 * GiB)) for size in (70, 30, 20, 12, 5)}
    assert all(estimate.peak <= size * GiB for size, estimate in found.items())
    seconds = [estimate.seconds for estimate in found.values()]
    assert all(more <= 1.03 * less for more, less in pairwise(seconds))
    assert seconds[0] < seconds[-1] and not found[70].plan.recomputed and found[5].plan.streamed


def test_each_step_down_is_smaller_and_brings_nothing_back_to_the_card(real_shape):
    report = plan(real_shape("Llama-3.2-1B"), gpu="t4")
    steps = [report.estimate]
    while smaller := report.planning.search.below(steps[-1].plan, report.planning.budget):
        assert smaller.peak < steps[-1].peak and smaller.plan.streamed >= steps[-1].plan.streamed
        steps.append(smaller)
    assert 5 < len(steps) < 40 and steps[-1].plan.streamed == 16


def test_a_job_that_does_not_fit_says_why_and_offers_changes_that_do(real_shape, capsys):
    model = real_shape("Llama-3.1-8B")
    flags = f"plan --model {model} --max-length 2048 --gpu t4 --host-memory 2GiB --json"
    assert cli.run(flags.split()) == 1
    answer = json.loads(capsys.readouterr().out)
    assert not answer["fits"] and "Host memory" in answer["obstacle"] and answer["other_cards"]["h100"]["fits"]
    (option,) = (change["option"] for change in answer["changes"] if "nf4" in change["option"])
    assert cli.run(f"{flags} {option}".split()) == 0


@pytest.mark.parametrize(
    ("model", "gpu", "gpus", "shards"),
    [
        ("dictalm2.0", "a100-80gb", 2, (1, 2)),
        ("dictalm2.0", "rtx4090", 8, (8,)),
        ("Llama-3.1-70B", "h100", 16, (16,)),
        ("Qwen3-8B", "h100", 16, (1, 8)),
    ],
)
def test_every_weight_plans_onto_several_cards_with_its_state_on_them(model, gpu, gpus, shards, real_shape):
    report = plan(real_shape(model), tune="full", gpu=gpu, gpus=gpus, batch_size=32)
    settings = report.settings
    assert report.fits and settings["shards"] in shards
    assert not (settings["host_optimizer"] or settings["host_gradients"] or settings["streamed"])


def test_a_model_that_fits_is_replicated_and_traffic_counts(real_shape):
    one, four = (plan(real_shape("Qwen3-0.6B"), tune="full", gpu="rtx4090", gpus=gpus) for gpus in (1, 4))
    assert four.fits and four.settings["shards"] == 1
    assert one.tokens_per_second < four.tokens_per_second < 3.5 * one.tokens_per_second


def test_plan_shows_what_fp8_would_gain_where_the_card_has_it(real_shape):
    model = "Llama-3.1-8B"
    plain, eight = (plan(real_shape(model), gpu="h100", quantize=kind) for kind in ("none", "fp8"))
    assert plain.to_json()["fp8"] == {"peak_bytes": eight.peak_bytes, "tokens_per_second": eight.tokens_per_second}
    assert eight.tokens_per_second > 1.3 * plain.tokens_per_second and "--quantize fp8" in str(plain)
    older, simulated = (plan(real_shape(model), gpu="a100-80gb", quantize=kind) for kind in ("none", "fp8"))
    assert older.fp8 is eight.fp8 is None and "simulated" in simulated.notes[0]
    assert simulated.parts["weights"] < 0.6 * older.parts["weights"]


def test_plan_predicts_what_int8_would_gain_and_never_chooses_it(real_shape):
    model = real_shape("Llama-3.1-8B")
    plain, eight = (plan(model, gpu="rtx3090", quantize=kind) for kind in ("none", "int8"))
    assert plain.to_json()["int8"] == {"peak_bytes": eight.peak_bytes, "tokens_per_second": eight.tokens_per_second}
    assert 1.5 < eight.tokens_per_second / plain.tokens_per_second < 4 and "--quantize int8" in str(plain)
    assert plain.planning.blueprint.kind is plain.fp8 is eight.int8 is None and not eight.notes
    older, simulated = (plan(model, gpu="v100-32gb", quantize=kind) for kind in ("none", "int8"))
    assert older.int8 is None and "simulated" in simulated.notes[0]


def test_graphs_are_chosen_where_launches_would_take_longest(real_shape):
    short, long = (plan(real_shape("Llama-3.1-8B"), gpu="h100", max_length=n) for n in (32, 2048))
    assert short.settings["captured"] and not long.settings["captured"]
    assert not short.planning.search.below(short.estimate.plan, short.planning.budget).plan.captured


@pytest.mark.parametrize(("family", "path"), [("llama", "fused"), ("gpt2", "packed"), ("olmo_hybrid", "rows")])
def test_plan_names_the_path(family, path, tiny_model):
    assert snugtune.plan(model=tiny_model(family), max_length=64, gpu="t4").path == path


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{3 * GiB}\n")
    (tmp_path / "memory.stat").write_text(f"anon {3 * GiB}\nfile 5\n")
    free = hardware.host_memory()
    monkeypatch.setattr(hardware, "_CGROUPS", [(tmp_path, "memory.max", "anon")])
    assert hardware.host_memory() == pytest.approx(hardware.psutil.Process().memory_info().rss, rel=0.01) != free


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="measures a CPU process on Linux")
def test_on_a_cpu_the_budget_holds_and_the_prediction_is_within_a_tenth(tiny_model, tmp_path):
    model = tiny_model(hidden_size=128, intermediate_size=1024, num_hidden_layers=24, max_position_embeddings=2048)
    data = jobs.write(tmp_path / "rows.jsonl", [{"text": "ab" * 750}])
    flags = f"train --model {model} --data {data} --dtype float32 --max-steps 1 --eval-fraction 0 --json --out"

    def summary(*more):
        command = [sys.executable, "-m", "snugtune", *flags.split(), tmp_path / str(len(more)), *more]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    roomy = summary()
    budget = int(0.75 * roomy["predicted_peak_bytes"])
    tight = summary("--memory", str(budget))
    assert tight["measured_peak_bytes"] <= budget < roomy["measured_peak_bytes"]
    for run in (roomy, tight):
        assert run["predicted_peak_bytes"] == pytest.approx(run["measured_peak_bytes"], rel=0.1)


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="measures a CPU process on Linux")
def test_on_a_cpu_passes_of_ever_new_lengths_do_not_grow_the_process(tiny_model, tmp_path):
    model = tiny_model(hidden_size=128, intermediate_size=512)
    data = jobs.write(tmp_path / "rows.jsonl", [{"text": "a" * length} for length in range(60, 120)])
    flags = f"train --model {model} --data {data} --dtype bfloat16 --batch-size 1 --epochs 1 --eval-fraction 0 --json"
    command = [sys.executable, "-m", "snugtune", *flags.split(), "--out", tmp_path / "run"]
    run = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert run["measured_peak_bytes"] <= 1.25 * run["predicted_peak_bytes"]  # over twice, with every kernel kept


def test_pinned_shards_are_counted_at_the_powers_of_two_that_they_take(tiny_model):
    model = tiny_model(hidden_size=96, intermediate_size=704, num_key_value_heads=4)
    estimator = snugtune.plan(model=model, max_length=64, gpu="h100", gpus=2).planning.search.estimator
    resident, streamed = (estimator(Plan(64, recomputed=3, streamed=n, shards=2)).host for n in (0, 3))
    # Half of each in bfloat16: four matrices of 9,216 bytes, three of 67,584, and two norms of 96.
    assert streamed - resident == 2 * 3 * (4 * 2**14 + 3 * 2**17 + 2 * 2**7)


def test_a_t4_is_planned_with_element_wise_kernels_and_with_graphs_for_short_rows(real_shape):
    report = plan(real_shape("Qwen3-0.6B"), gpu="t4", max_length=32)
    kernels = report.planning.kernels.fast()
    assert {"norm", "rotary", "gate", "logprobs", "unpack"} <= set(kernels) and "attention" not in kernels
    assert report.settings["captured"] and not plan(real_shape("Qwen3-0.6B"), gpu="t4").settings["captured"]


@pytest.mark.parametrize(
    "name", ["NVIDIA GeForce RTX 5070 Ti", "5060 Ti", "RTX PRO 6000", "B200", "AMD Instinct MI300X"]
)
def test_todays_cards_are_known_as_people_spell_them(name, tiny_model):
    report = snugtune.plan(model=tiny_model(), max_length=64, gpu=name)
    assert report.fits and report.settings["dtype"] == "bfloat16"
    assert report.planning.card.abilities.fp8 == report.planning.card.abilities.flash_attention == ("AMD" not in name)
