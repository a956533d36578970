"""Several processes give the losses and gradient norms of one. They are slow to start, so each does many jobs."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import jobs
import pandas as pd
import psutil
import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import snugtune
from snugtune.engine.folder import RunFolder
from snugtune.ops.group import Group

SCRIPT = Path(__file__).with_name("in_processes.py")
# 19 rows in updates of 6 leave a last update of one row, and so processes with none.
SHORT = {"batch_size": 6, "max_steps": 4, "eval_every": 0, "save_every": 2, "learning_rate": 1e-3}
JOBS = {
    "sft": ("sft", "qwen2", {"tune": "full"}),
    "qlora": ("sft", "qwen3_moe", {"quantize": "nf4"}),
    "balanced": ("sft", "qwen3_moe", {"tune": "full", "router_aux_loss_coef": 0.5}),
    "classify": ("classify", "bert", {"tune": "full"}),
    "reward": ("reward", "llama", {"quantize": "nf4"}),
    "dpo": ("dpo", "gemma2", {"tune": "full"}),
    "ppo": ("ppo", "llama", {}),
    "grpo": ("grpo", "llama", {"tune": "full", "beta": 0.1}),
}
MORE_JOBS = {
    "int8": ("sft", "qwen3_moe", {"quantize": "int8"}),
    "labels": ("labels", "llama", {}),
    "regress": ("regress", "llama", {"tune": "full"}),
    "kto": ("kto", "llama", {"tune": "full"}),
    "orpo": ("orpo", "llama", {}),
    "simpo": ("simpo", "llama", {}),
    "hybrid": ("grpo", "qwen3_5_text", {"tune": "full"}),
    "shared keys": ("dpo", "gemma4_text", {"tune": "full"}),
}
RUNGS = {"recomputed": 2, "offloaded": 1, "streamed": 1, "tile": 16, "host_gradients": True, "host_optimizer": True}
EXHAUSTIVE = pytest.mark.exhaustive
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    for name, value in {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def forked(listed, file, processes, machines=1):
    file.write_text(json.dumps(listed))
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with subprocess.Popen([sys.executable, SCRIPT, file, str(processes), str(machines)], env=environment) as parent:
        try:
            assert parent.wait(900) == 0
        finally:
            parent.send_signal(signal.SIGINT)  # which also ends its children


def torchrun(listed, file, processes, machines=1):
    file.write_text(json.dumps(listed))
    port = free_port()
    flags = f"--nnodes {machines} --nproc-per-node {processes} --master-addr 127.0.0.1 --master-port {port} --node-rank"
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
    nodes = [subprocess.Popen([*command, str(node), SCRIPT, file]) for node in range(machines)]
    try:
        assert [node.wait(900) for node in nodes] == [0] * machines
    finally:
        for node in nodes:
            node.terminate()


def figures(out):
    names = ("step", "loss", "grad_norm", "reward", "eval_loss", "eval_accuracy", "eval_macro_f1", "tokens")
    return [line[name] for line in snugtune.Run(out).metrics for name in names if name in line]


@pytest.fixture(scope="module")
def alone(tiny_model, tmp_path_factory):
    """alone(name) is the folder of one of JOBS, trained once in one process."""

    @cache
    def trained(name):
        task, family, fields = (JOBS | MORE_JOBS)[name]
        return snugtune.train(
            **jobs.job(task, tiny_model(family), tmp_path_factory.mktemp(name), **SHORT, **fields)
        ).path

    return trained


@pytest.mark.parametrize(
    ("start", "processes", "machines", "plans", "names"),
    [
        pytest.param(torchrun, 2, 1, [{}, {"shards": 2} | RUNGS], list(JOBS), id="two"),
        # Three do not divide a weight evenly. These jobs have whole weights, quantized ones, and sampling.
        pytest.param(forked, 3, 1, [{}, {"shards": 3}], ["qlora", "grpo"], id="three", marks=EXHAUSTIVE),
        pytest.param(forked, 2, 2, [{"shards": 2}], ["sft", "reward"], id="two machines", marks=EXHAUSTIVE),
        pytest.param(torchrun, 3, 1, [{}, {"shards": 3}], list(JOBS), id="every task on three", marks=EXHAUSTIVE),
        pytest.param(forked, 2, 1, [{}, {"shards": 2}], list(MORE_JOBS), id="more tasks", marks=EXHAUSTIVE),
        pytest.param(
            forked,
            2,
            1,
            [{"shards": 2} | RUNGS],
            ["hybrid", "shared keys", "balanced"],
            id="variants",
            marks=EXHAUSTIVE,
        ),
        pytest.param(forked, 2, 1, [{"shards": 2} | RUNGS], ["int8"], id="int8", marks=EXHAUSTIVE),
        pytest.param(torchrun, 2, 2, [{"shards": 2}], ["sft", "reward"], id="two of torchrun", marks=EXHAUSTIVE),
    ],
)
def test_every_task_learns_as_in_one_process(start, processes, machines, plans, names, alone, tiny_model, tmp_path):
    listed = [
        (task, tiny_model(family), str(tmp_path / f"{name}-{number}"), SHORT | fields, {"tokens": 90} | plan)
        for number, plan in enumerate(plans)
        for name, (task, family, fields) in (JOBS | MORE_JOBS).items()
        if name in names
    ]
    start(listed, tmp_path / "jobs.json", processes, machines)
    for *_, out, _, plan in listed:
        one, summary = alone(Path(out).name[:-2]), snugtune.Run(out).summary
        assert (summary["processes"], summary["settings"]["shards"]) == (processes * machines, plan.get("shards", 1))
        coarse = 100 if "int8" in names else 1  # The least change to a sum now and then rounds it to the next code.
        assert figures(out) == pytest.approx(figures(one), rel=1e-4 * coarse, abs=1e-5), out
        ours, theirs = (
            load_file(max(Path(run).glob("model/*.safetensors"), key=lambda p: p.stat().st_size)) for run in (out, one)
        )
        tiny.assert_same(ours, theirs, 2e-3 * coarse)


def test_a_checkpoint_resumes_on_another_number_of_processes(tiny_model, tmp_path):
    def job(name, steps, optimizer):
        fields = SHORT | {"tune": "full", "schedule": "constant", "warmup": 0, "eval_every": 2, "optimizer": optimizer}
        return "sft", tiny_model(), str(tmp_path / f"{name}-{optimizer}"), fields | {"max_steps": steps}

    def train(task, model, out, fields):
        snugtune.train(**jobs.job(task, model, out, **fields))

    optimizers = ("adamw", "adamw_8bit")
    for optimizer in optimizers:
        train(*job("whole", 6, optimizer)), train(*job("moved", 2, optimizer))
    forked([(*job("moved", 4, optimizer), {"shards": 2}) for optimizer in optimizers], tmp_path / "jobs.json", 2)

    # Each process holds half of the state, and torch's distributed checkpoint reads the halves as one.
    sharded, whole = (tmp_path / f"{name}-adamw/checkpoints/step-00000004/optimizer" for name in ("moved", "whole"))
    expected = load_file(whole / "shard-00000.safetensors")
    halves = [sum(part.numel() for part in load_file(file).values()) for file in sharded.iterdir()]
    assert halves == [sum(part.numel() for part in expected.values()) // 2] * 2
    found = {name: torch.zeros_like(part) for name, part in expected.items()}
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(sharded)))
    tiny.assert_same(found, expected, 1e-3)

    for optimizer in optimizers:
        train(*job("moved", 6, optimizer))
        assert figures(tmp_path / f"moved-{optimizer}") == pytest.approx(
            figures(tmp_path / f"whole-{optimizer}"), rel=1e-3
        )


def test_a_notebooks_generator_frame_and_reward_reach_the_processes(tiny_model, tmp_path):
    asked = []

    def grade(query, response):
        asked.append(query)
        return jobs.vowels(query, response)

    async def last_token(prompts, completion_ids, log_metric, **kwargs):
        log_metric("calls", 1)
        return [ids[-1] / 100 if len(text) % 3 else None for text, ids in zip(prompts, completion_ids, strict=True)]

    def job(name):
        stream = {"data": (row for row in jobs.rows("grpo", 200)), "max_prompt_length": 80}
        stream |= {"reward": [grade, last_token], "reward_weights": [1, 0.5]}
        held_out = {"eval_data": pd.DataFrame(jobs.rows("grpo", 3)), "eval_fraction": None}
        return jobs.job("grpo", tiny_model(), tmp_path / name, **SHORT, **stream, **held_out)

    snugtune.train(**job("one"))
    once = len(asked)
    lines = []
    run = snugtune.train(**job("two"), gpus=2, callbacks=lines.append)
    assert (run.summary["processes"], run.metrics) == (2, lines)
    assert figures(tmp_path / "two") == pytest.approx(figures(tmp_path / "one"), rel=1e-4, abs=1e-5)
    assert sorted(asked[once:]) == sorted(asked[:once])
    one, two = (snugtune.Run(tmp_path / name).metrics[1] for name in ("one", "two"))
    assert all(two[name] == pytest.approx(one[name]) for name in ("rewards/last_token", "logged/calls"))


def test_killing_one_process_ends_the_others_and_the_same_command_resumes(tiny_model, tmp_path):
    data, out = jobs.write(tmp_path / "rows.jsonl", jobs.rows("sft")), tmp_path / "run"
    flags = f"train --model {tiny_model()} --data {data} --max-steps 60 --save-every 3 --dtype float32 --out"
    command = [sys.executable, "-m", "snugtune", *flags.split(), out, "--gpus", "2"]

    def stopped(stop):
        before = len(RunFolder(out).lines())
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as parent:
            while len(RunFolder(out).lines()) < before + 8 and parent.poll() is None:
                time.sleep(0.01)
            workers = psutil.Process(parent.pid).children()
            stop(parent, workers)
            said = parent.communicate(timeout=120)[1]
        assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
        return parent.returncode, said

    status, said = stopped(lambda parent, workers: workers[1].kill())
    assert status == 1 and "killed by SIGKILL" in said
    status, said = stopped(lambda parent, workers: parent.send_signal(signal.SIGTERM))
    assert status == 143 and "Resuming" in said and "Saved at update" in said
    whole = snugtune.train(out / "job.yaml", out=tmp_path / "whole", gpus=1)
    snugtune.train(out / "job.yaml", gpus=1)
    assert figures(out) == pytest.approx(figures(whole.path), rel=1e-3)


# A reward's file is imported in every process, which lets it make the second one run out of memory, once.
SHORT_OF_MEMORY = """
import os, pathlib
from snugtune.engine.runner import Runner
from snugtune.planner import estimate

estimate.shard_counts = lambda profiler, group: [SHARDS]
over, flag = Runner.over, pathlib.Path(__file__).with_suffix(".failed")

def failing(runner, examples, each):
    def guarded(pack):
        found = each(pack)
        if os.environ["RANK"] == "1" and flag.with_name("run").joinpath("checkpoints").exists() and not flag.exists():
            flag.touch()
            raise MemoryError
        return found
    return over(runner, examples, each if runner.network.tokenizer is None else guarded)

Runner.over = failing

def grade(query, response):
    return sum(letter in "aeiou" for letter in response) + len(response) / 100
"""


@pytest.mark.parametrize("shards", [1, 2])
def test_one_process_running_out_of_memory_does_not_end_the_run(shards, alone, tiny_model, tmp_path):
    (tmp_path / "faulty.py").write_text(SHORT_OF_MEMORY.replace("SHARDS", str(shards)))
    task, family, fields = JOBS["grpo"]
    job = jobs.job(task, tiny_model(family), tmp_path / "run", **SHORT, **fields)
    summary = snugtune.train(**job | {"reward": f"{tmp_path}/faulty.py:grade", "gpus": 2, "overwrite": True}).summary
    assert (summary["retries"], summary["settings"]["shards"]) == (1, shards)
    assert figures(tmp_path / "run") == pytest.approx(figures(alone("grpo")), rel=1e-4, abs=1e-5)
    assert not (tmp_path / "run" / ".snugtune-restart.json").exists()


COUNTING = """
from snugtune.rollout.decoder import Decoder

prefill = Decoder.prefill

def counted(decoder, prompts, *rest):
    if decoder.network.sharding:
        with open(f"{__file__}.{decoder.network.device.group.rank}", "a") as file:
            file.writelines(f"{prompt.tokens.tolist()}\\n" for prompt in prompts)
    return prefill(decoder, prompts, *rest)

Decoder.prefill = counted

def grade(query, response):
    return sum(letter in "aeiou" for letter in response) + len(response) / 100
"""


def test_sharded_processes_divide_the_prompts(tiny_model, tmp_path):
    """Three prompts leave one process with more to sample, and so the other with idle passes."""
    (tmp_path / "counting.py").write_text(COUNTING)
    fields = {"batch_size": 3, "max_steps": 1, "eval_fraction": 0, "eval_every": 0}
    snugtune.train(**jobs.job("grpo", tiny_model(), tmp_path / "one", **fields))
    fields["reward"], plan = f"{tmp_path}/counting.py:grade", {"tokens": 90, "shards": 2, "sequences": 3}
    forked([("grpo", tiny_model(), str(tmp_path / "two"), fields, plan)], tmp_path / "jobs.json", 2)
    read = [(tmp_path / f"counting.py.{rank}").read_text().splitlines() for rank in range(2)]
    assert sorted(map(len, read)) == [1, 2] and not set(read[0]) & set(read[1])
    assert figures(tmp_path / "two") == pytest.approx(figures(tmp_path / "one"), rel=1e-4, abs=1e-5)


def test_rows_are_dealt_evenly_and_once():
    sizes = [9, 1, 5, 5, 3, 3, 2, 8]
    shares = [Group(rank, 3).share(sizes) for rank in range(3)]
    assert sorted(index for share in shares for index in share) == list(range(8))
    loads = [sum(sizes[index] for index in share) for share in shares]
    assert max(loads) - min(loads) <= 2
