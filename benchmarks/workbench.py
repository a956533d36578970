"""Random-weight models of true shapes, random rows, and timed runs through the public API. No download is needed."""

import json
import multiprocessing
import random
import statistics
import string
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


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
    "gpt2": {"model_type": "gpt2"},
    "distilbert": {"model_type": "distilbert"},
}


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
    builder = transformers.AutoModelForMaskedLM if shape == "distilbert" else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = builder.from_config(config, dtype=torch.bfloat16)
    like, device = model.state_dict(), "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(0)

    def values(name):
        tensor = torch.empty_like(like[name], device=device)
        norm = name.endswith("weight") and "gemma" not in shape  # Gemma's norms store their distance from 1
        return [tensor.normal_(std=0.02, generator=generator) if tensor.ndim > 1 else tensor.fill_(norm)]

    write_model(model, values, path)
    words = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    ends = {"pad_token": "<pad>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ends).save_pretrained(path)
    config.save_pretrained(path)
    return str(path)


def rows(task, count, length, answer=300):
    rng = random.Random(0)

    def ids(size):
        return [rng.randrange(100, 30000) for _ in range(size)]

    def text(size):
        return "".join(rng.choices(string.ascii_letters, k=size))

    if task == "sft":
        return [{"input_ids": ids(length)} for _ in range(count)]
    if task == "classify":
        return [{"text": text(length), "label": row % 2} for row in range(count)]
    return [{"prompt": text(length), "chosen": text(answer), "rejected": text(answer)} for _ in range(count)]


def _train(fields, plan):
    started = time.time()
    import snugtune
    from snugtune.api import training
    from snugtune.spec.plan import Plan

    with tempfile.TemporaryDirectory() as out:
        job = snugtune.Job.read(**fields, eval_fraction=0, warmup=0, schedule="constant", out=out)
        run = training.train(job, Plan(**plan)) if plan else snugtune.train(job)
        updates, summary = run.metrics, run.summary
        seconds = time.time() - started
    timed = updates[min(3, len(updates) - 1) :]
    return {
        "tokens_per_second": round(statistics.median(line["tokens"] / line["seconds"] for line in timed), 1),
        "loss": [round(updates[0]["loss"], 4), round(updates[-1]["loss"], 4)],
        "learned": updates[-1]["loss"] < updates[0]["loss"],
        "seconds": round(seconds, 1),
        **{name: summary[name] for name in ("predicted_peak_bytes", "measured_peak_bytes", "retries", "settings")},
    }


def apart(function, *arguments):
    """Call it in a fresh process, so that this one holds no memory on the card and each run starts cold."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(fields, plan=None):
    """The data is one batch, seen again and again, so its loss must fall."""
    return apart(_train, fields, plan)


def report(result):
    print(json.dumps(result), flush=True)
    return result
