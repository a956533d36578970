"""A GRPO update beside TRL's (without vLLM), and decoding beside the memory-bandwidth bound.

    python benchmarks/grpo.py                 with a card: Qwen3-0.6B, 8 prompts x 8 samples x 512 new tokens
    OMP_NUM_THREADS=1 python benchmarks/grpo.py --cpu         SmolLM2-135M, 2 prompts x 8 samples x 32 new tokens

Weights are random, so answers run to their limit and every side does the same work. Each side runs in a fresh process
and prints one JSON object. On a CPU the times are CPU seconds, which a busy machine distorts less.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from workbench import SHAPES, apart, checkpoint, report

GROUP, RATE = 8, 1e-4
CARD_TARGET, CPU_TARGET = 5, 4  # An update should be this many times as fast as that of TRL's defaults.


@dataclass(frozen=True)
class Work:
    shape: str
    prompts: int
    length: int
    new: int
    updates: int  # the first is not timed
    cpu: bool
    model: str = ""

    def clock(self):
        import torch

        if self.cpu:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def ids(self, count):
        rng = random.Random(0)
        return [[rng.randrange(2, SHAPES[self.shape]["vocab_size"]) for _ in range(self.length)] for _ in range(count)]

    def texts(self):
        return [" ".join(f"w{token}" for token in ids) for ids in self.ids(self.prompts * self.updates)]


ON_A_CARD, ON_A_CPU = Work("qwen3-0.6b", 8, 128, 512, 5, False), Work("smollm2-135m", 2, 64, 32, 3, True)
SMALL = Work("tiny-qwen3-0.6b", 1, 8, 4, 3, False)


def with_model(work, folder):
    return replace(work, model=apart(model_with_words, work.shape, folder))


def model_with_words(shape, folder):
    """The random model, with a tokenizer that has a word for each of its ids."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    path = checkpoint(shape, folder)
    words = ["<pad>", "</s>", *(f"w{token}" for token in range(2, SHAPES[shape]["vocab_size"]))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = {"pad_token": "<pad>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ends).save_pretrained(path)
    return path


class Reward:
    """It differs within every group, so no side can skip one. It is called once an update, which times them."""

    __name__ = "digit_sum"

    def __init__(self, work):
        self.work, self.times, self.lengths = work, [], []

    def __call__(self, completions, **_):
        self.times.append(self.work.clock())
        self.lengths += [len(text.split()) for text in completions]
        return [sum(int(digit) for digit in text if digit.isdigit()) / len(text or " ") for text in completions]

    def result(self, norms):
        if not min(norms) > 0:
            raise RuntimeError(f"An update had no gradient: {norms}")
        seconds = [later - earlier for earlier, later in pairwise(self.times)]
        return {
            "update_seconds": round(statistics.median(seconds[len(seconds) > 2 :]), 2),
            "each": [round(each, 2) for each in seconds],
            "answer_tokens": round(statistics.mean(self.lengths), 1),
        }


def job_fields(work):
    fields = {"model": work.model, "task": "grpo", "batch_size": work.prompts, "group_size": GROUP}
    return fields | {"max_new_tokens": work.new, "max_prompt_length": work.length, "max_steps": work.updates}


def snugtune_update(work):
    import snugtune

    reward, rows = Reward(work), [{"text": text} for text in work.texts()]
    with tempfile.TemporaryDirectory() as out:
        fields = {"data": rows, "text_column": "text", "eval_fraction": 0, "learning_rate": RATE, "out": out}
        run = snugtune.train(reward=reward, **fields, **job_fields(work))
        names = ("predicted_peak_bytes", "measured_peak_bytes", "settings", "kernels", "fallbacks")
        shown = {name: run.summary[name] for name in names}
        return reward.result([line["grad_norm"] for line in run.metrics]) | shown


def _dtype(work):
    from snugtune import Job
    from snugtune.engine import hardware
    from snugtune.storage.source import open_source

    return hardware.dtype_for(Job(model=work.model), hardware.this_card(), open_source(work.model))


def trl_update(work, recompute=True):
    """TRL's defaults, but for the dtype, which is snugtune's: a CPU that only emulates bfloat16 would crawl."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    reward, dtype = Reward(work), _dtype(work)
    with tempfile.TemporaryDirectory() as out:
        settings = GRPOConfig(
            out, max_steps=work.updates, learning_rate=RATE, num_generations=GROUP, max_completion_length=work.new,
            per_device_train_batch_size=GROUP, gradient_accumulation_steps=work.prompts, use_cpu=work.cpu,
            bf16=dtype == torch.bfloat16, fp16=dtype == torch.float16,
            gradient_checkpointing=recompute, logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        rows = Dataset.from_dict({"prompt": work.texts()})
        model = AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype)
        trainer = GRPOTrainer(model, reward, settings, rows, peft_config=adapter)
        with redirect_stdout(sys.stderr):
            trainer.train()
    return reward.result([line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line])


def trl_update_keeping_activations(work):
    return trl_update(work, recompute=False)


def snugtune_sampling(work):
    """A step must read every weight once, each prompt's keys and values once, and each answer's own."""
    import numpy as np
    import torch

    import snugtune
    from snugtune.api.loading import Ladder, device_for, loaded
    from snugtune.rollout.sampler import Sampling, sample

    planned = snugtune.plan(**job_fields(work))
    device, estimator = device_for(planned.planning), planned.planning.search.estimator
    runner = loaded(Ladder(planned.planning, device), planned.estimate.plan, print)
    block, reads = torch.ones(2**27, device=device.torch), []
    for _ in range(5):
        started = work.clock()
        block.sum()
        reads.append(block.nbytes / (work.clock() - started))
    result = {"bandwidth": round(max(reads))}
    for prompts, copies in [(work.prompts, GROUP)] * (2 - work.cpu) + [(1, 1)] * (2 - work.cpu):  # a card warms up
        ticks = []
        started, ids = work.clock(), [np.array(each) for each in work.ids(prompts)]

        def tick(index, token, ticks=ticks):
            if index == 0:
                ticks.append(work.clock())

        sample(runner.network, ids, Sampling(work.new, (), 1.0), runner, copies=copies, on_token=tick)
        token = estimator.generation.slot / (work.length + work.new)
        cached = prompts * (work.length + copies * work.new / 2) * token
        step, bound = (ticks[-1] - ticks[0]) / (len(ticks) - 1), (estimator.whole.weights + cached) / max(reads)
        figures = {"seconds": work.clock() - started, "step_ms": 1e3 * step, "bound_ms": 1e3 * bound}
        result[f"{prompts * copies}_sequences"] = {name: round(value, 2) for name, value in figures.items()}
    return result


def continuous_batching(work):
    """transformers' own, on the same sequences and adapters."""
    import transformers
    from peft import LoraConfig, inject_adapter_in_model

    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=_dtype(work))
    model = inject_adapter_in_model(LoraConfig(r=16, target_modules="all-linear"), model).eval()
    model.to("cpu" if work.cpu else "cuda")
    sampling = transformers.GenerationConfig(max_new_tokens=work.new, do_sample=True, top_k=0, eos_token_id=-1)
    prompts = [ids for ids in work.ids(work.prompts) for _ in range(GROUP)]
    # Left alone, it takes most of the free memory for its cache.
    blocks = 2 * len(prompts) * -(-(work.length + work.new) // 256)
    limits = transformers.ContinuousBatchingConfig(num_blocks=blocks, max_batch_tokens=2048)
    for _ in range(2 - work.cpu):
        started = work.clock()
        answers = model.generate_batch(prompts, sampling, continuous_batching_config=limits, progress_bar=False)
        seconds = work.clock() - started
    return {"seconds": round(seconds, 2), "tokens": sum(len(each.generated_tokens) for each in answers.values())}


SIDES = {
    side.__name__: side
    for side in (snugtune_update, trl_update, trl_update_keeping_activations, snugtune_sampling, continuous_batching)
}


def beside_target(found, target):
    """In words, or None unless both sides have a time."""
    ours, theirs = (found.get(name, {}).get("update_seconds") for name in ("snugtune_update", "trl_update"))
    if not (ours and theirs):
        return None
    outcome = "met" if theirs / ours >= target else "missed"
    return f"An update is {theirs / ours:.2f} times as fast as TRL's. The target of {target} times is {outcome}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--only", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--models", default=Path(tempfile.gettempdir(), "snugtune-grpo"), help="kept between runs")
    arguments = parser.parse_args()
    if arguments.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    work = with_model(ON_A_CPU if arguments.cpu else ON_A_CARD, arguments.models)
    print(work, file=sys.stderr)
    found = {}
    for name in arguments.only:
        found[name] = apart(SIDES[name], work)
        report({"side": name} | found[name])
    if verdict := beside_target(found, CPU_TARGET if arguments.cpu else CARD_TARGET):
        print(verdict, file=sys.stderr)


if __name__ == "__main__":
    main()
