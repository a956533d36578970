"""Random-weight models of true shapes, random rows, and timed runs through the public API. No download is needed."""

import json
import multiprocessing
import random
import statistics
import string
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path

WARM_UP = 3  # updates that are not timed


def _decoder(kind, layers, hidden, mlp, heads, shared, vocabulary, context, **more):
    names = "model_type num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
    fields = dict(zip(names.split(), (kind, layers, hidden, mlp, heads, shared), strict=True))
    return fields | {"vocab_size": vocabulary, "max_position_embeddings": context} | more


SHAPES = {
    "llama3-8b": _decoder("llama", 32, 4096, 14336, 32, 8, 128256, 131072),
    "mistral-7b": _decoder("mistral", 32, 4096, 14336, 32, 8, 32000, 32768, sliding_window=4096),
    "qwen3-0.6b": _decoder("qwen3", 28, 1024, 3072, 16, 8, 151936, 40960, head_dim=128, tie_word_embeddings=True),
    "gemma2-2b": _decoder("gemma2", 26, 2304, 9216, 8, 4, 256000, 8192, head_dim=256),
    "smollm2-135m": _decoder("llama", 30, 576, 1536, 9, 3, 49152, 8192, tie_word_embeddings=True),
    "falcon-7b": {"model_type": "falcon", "vocab_size": 65024},
    "qwen3-moe": _decoder("qwen3_moe", 8, 2048, 6144, 32, 4, 151936, 40960, head_dim=128),
    "qwen3.5-9b": _decoder("qwen3_5_text", 32, 4096, 12288, 16, 4, 248320, 262144, head_dim=256)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    "gemma4-e4b": _decoder("gemma4_text", 42, 2560, 10240, 8, 2, 262144, 131072, head_dim=256, global_head_dim=512)
    | {"sliding_window": 512, "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0},
    "gpt-oss-20b": _decoder("gpt_oss", 24, 2880, 2880, 64, 8, 201088, 131072, head_dim=64, num_local_experts=32),
    "gpt2": {"model_type": "gpt2"},
    "distilbert": {"model_type": "distilbert"},
}
# Each family again as "tiny-...", to try a script with. What differs from a Llama's field names is given by family.
_TINY = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "vocab_size": 259}
_TINY_DECODER = {"intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 32}
_TINY_FAMILIES = {
    "falcon": {},
    "gpt2": {},
    "distilbert": {"hidden_dim": 128},
    "qwen3_moe": _TINY_DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5_text": _TINY_DECODER
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "gemma4_text": _TINY_DECODER
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 259},
    "gpt_oss": _TINY_DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
SHAPES |= {
    f"tiny-{name}": fields | _TINY | _TINY_FAMILIES.get(fields["model_type"], _TINY_DECODER)
    for name, fields in SHAPES.items()
}


def sized(shape, task, count, length, answer=300, small=False):
    """The shape, and the arguments of `rows`. If `small`, both are so small that only their errors mean anything."""
    if not small:
        return shape, {"task": task, "count": count, "length": length, "answer": answer}
    length = (10, 40) if isinstance(length, tuple) else 32
    data = {"task": task, "count": min(count, 2), "length": length, "answer": 8, "vocabulary": _TINY["vocab_size"]}
    return f"tiny-{shape}", data


def checkpoint(shape, folder, layers=None):
    """The folder of a model with this shape and a tokenizer of one token a byte. It is written on first use."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    from snugtune.model.saving import write_model

    path = Path(folder, f"{shape}-{layers or 'all'}")
    if (path / "config.json").exists():
        return str(path)
    path.mkdir(parents=True, exist_ok=True)
    fields = SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
    config = transformers.AutoConfig.for_model(**fields | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1})
    builder = transformers.AutoModelForMaskedLM if "distilbert" in shape else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = builder.from_config(config, dtype=torch.bfloat16)
    like, device = model.state_dict(), "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(0)

    def values(name):
        tensor = torch.empty_like(like[name], device=device)
        centred = config.model_type in ("gemma2", "qwen3_5_text") and not name.endswith("linear_attn.norm.weight")
        norm = name.endswith(("weight", "layer_scalar")) and not centred  # those store their distance from 1
        return [tensor.normal_(std=0.02, generator=generator) if tensor.ndim > 1 else tensor.fill_(norm)]

    write_model(model, values, path)
    words = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    ends = {"pad_token": "<pad>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ends).save_pretrained(path)
    config.save_pretrained(path)
    return str(path)


def rows(task, count, length, answer=300, vocabulary=30000):
    """For sft, `length` may be a range."""
    rng = random.Random(0)

    def ids(size):
        return [rng.randrange(100, vocabulary) for _ in range(size)]

    def text(size):
        return "".join(rng.choices(string.ascii_letters, k=size))

    if task == "sft":
        return [{"input_ids": ids(rng.randint(*length) if isinstance(length, tuple) else length)} for _ in range(count)]
    if task == "classify":
        return [{"text": text(length), "label": row % 2} for row in range(count)]
    return [{"prompt": text(length), "chosen": text(answer), "rejected": text(answer)} for _ in range(count)]


class _Enough(BaseException):
    pass


def _train(fields, plan, steps, profile):
    """A long run, left after `steps` updates, so that nothing is saved."""
    started = time.time()
    import torch

    import snugtune
    from snugtune.api import training
    from snugtune.engine.folder import RunFolder
    from snugtune.spec.plan import Plan

    RunFolder.check_room = lambda folder, needed: None  # for checkpoints, of which none is written
    kernel_check = _timed_kernel_check()
    lines, result, logged = [], {}, training._Training.logged
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if profile else None

    def watch(run, line):
        logged(run, line)
        if run.device.is_card:
            torch.cuda.synchronize()
        lines.append(line | {"at": time.perf_counter()})
        result.setdefault("first_update_seconds", round(time.time() - started, 1))
        if profiler and len(lines) == steps:
            profiler.start()
        if len(lines) == steps + bool(profiler):
            result.update(_peaks(run, runners[-1]), kernel_check=kernel_check)
            raise _Enough

    loaded, runners = training.loaded, []
    training._Training.logged, training.loaded = watch, lambda *given: runners.append(loaded(*given)) or runners[-1]
    with tempfile.TemporaryDirectory() as out, suppress(_Enough):
        job = snugtune.Job.read(
            **{"max_steps": 100_000} | fields, eval_fraction=0, warmup=0, schedule="constant", out=out
        )
        training.train(job, Plan(**plan)) if plan else snugtune.train(job)
    if profiler:
        profiler.stop()
        kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
        result["profile"] = [[round(each.device_time_total / 1e3, 2), each.count, each.key[:110]] for each in kernels]
    # As for the peer, an update lasts from the end of the one before, so logging counts too.
    timed = pairwise(lines[min(WARM_UP, steps - 1) - 1 : steps])
    speeds = [line["tokens"] / (line["at"] - before["at"]) for before, line in timed]
    return {
        "tokens_per_second": round(statistics.median(speeds), 1),
        "loss": [round(lines[0]["loss"], 4), round(lines[-1]["loss"], 4)],
        "learned": lines[-1]["loss"] < lines[0]["loss"],
    } | result


def _timed_kernel_check():
    """A dict that gets the seconds of the card's check of this job's kernels: cold, and then from its cache.

    The first is None if an earlier job had the same cases, and the second if the verdict was not worth keeping.
    """
    from snugtune.api.card import Tryout

    found, verdict = {}, Tryout.verdict

    def timed(tryout, *arguments):
        before, started = tryout.remembered(), time.perf_counter()
        result = verdict(tryout, *arguments)
        checked = time.perf_counter()
        kept = tryout.remembered() and verdict(replace(tryout), *arguments)
        found["cold_seconds"] = None if result == before else round(checked - started, 1)
        found["warm_seconds"] = round(time.perf_counter() - checked, 3) if kept else None
        return result

    Tryout.verdict = timed
    return found


def _peaks(run, runner):
    import torch

    peak = run.device.peak()
    if run.device.is_card:  # with the context as it is, and not as the planner takes it to be
        free, total = torch.cuda.mem_get_info()
        peak = torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()
    return {
        "predicted_tokens_per_second": run.report.tokens_per_second,
        "predicted_peak_bytes": run.report.peak_bytes,
        "measured_peak_bytes": peak,
        "reserved_bytes": torch.cuda.max_memory_reserved() if run.device.is_card else None,
        "allocated_bytes": torch.cuda.max_memory_allocated() if run.device.is_card else None,
        "parts": run.report.parts,
        "retries": runner.retries,
        "settings": asdict(runner.network.plan),
        "kernels": {name: runner.network.kernels[name] for name in runner.network.kernels.fast()},
        "fallbacks": [asdict(each) for each in run.device.fallbacks],
    }


def apart(function, *arguments, imported=False):
    """Call it in a fresh process, so that this one holds no memory on the card and each run starts cold.

    If `imported`, the process starts with the libraries imported.
    """
    context = multiprocessing.get_context("forkserver" if imported else "spawn")
    if imported:
        context.set_forkserver_preload(["snugtune.api.training", "transformers.modeling_utils", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def measure(fields, plan=None, steps=9, profile=False, imported=False):
    """The data is one batch, seen again and again, so its loss must fall."""
    return apart(_train, fields, plan, steps, profile, imported=imported)


def report(result):
    print(json.dumps(result), flush=True)
    return result
