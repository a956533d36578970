"""How a verdict is reached, remembered, agreed and kept."""

import subprocess
import time

import cards
import pytest
import simcard
import torch
from hypothesis import given
from hypothesis import strategies as st

from snugtune.api import card as card_api
from snugtune.engine import hardware
from snugtune.ops.agreement import mismatch, precision
from snugtune.ops.candidates import candidates
from snugtune.ops.device import Device
from snugtune.spec.cards import CARDS
from snugtune.spec.kernels import PLAIN, Fallback, in_words
from snugtune.spec.plan import Plan
from snugtune.tuning import bench, child
from snugtune.tuning.bench import Bench, Trial
from snugtune.tuning.cache import CardCache
from snugtune.tuning.cases import AttentionCase, Case, Heads, Noise
from snugtune.tuning.verdict import Verdict, agreed, judge

H100 = CARDS["h100"]
ATTENTIONS = candidates(H100.abilities, torch.bfloat16)["attention"]


class Scripted:
    """A child whose candidates for attention take these seconds, or have these faults."""

    bench = Bench(H100, 0, H100.memory)

    def __init__(self, outcomes):
        self.outcomes, self.tried = dict(zip(ATTENTIONS, outcomes, strict=True)), []

    def ask(self, method, kernels=None, dtype=None, cases=None, timed=False):
        if method != "trial":
            return None
        self.tried.append(kernels.attention)
        outcome = self.outcomes[kernels.attention]
        if outcome == "dies":
            raise child.Died("it crashed", True)
        return Trial(outcome) if outcome == "wrong" else Trial(seconds=outcome if timed else None)


def verdict_of(outcomes, timed=True, seconds=60):
    scripted = Scripted(outcomes)
    return judge(scripted, torch.bfloat16, [Case("attention", True)], timed, seconds), scripted.tried


outcomes = st.tuples(*[st.sampled_from(["wrong", "dies", 1.0, 2.0, 3.0])] * (len(ATTENTIONS) - 1), st.just(2.5))


@given(outcomes)
def test_the_fastest_right_candidate_wins_and_untimed_the_first(outcomes):
    right = {name: seconds for name, seconds in zip(ATTENTIONS, outcomes, strict=True) if isinstance(seconds, float)}
    first = next(iter(right))
    assert verdict_of(outcomes)[0].kernels().attention == min(right, key=right.get)
    for verdict, tried in (verdict_of(outcomes, timed=False), verdict_of(outcomes, seconds=0)):
        kernels, before = verdict.kernels(), ATTENTIONS[: ATTENTIONS.index(first)]
        assert kernels.fast() == ["attention"] * (first != PLAIN) and kernels.attention == first
        assert tried == [*before, first][: len(ATTENTIONS) - 1]
        assert [(each.candidate, each.instead) for each in verdict.fallbacks(kernels)] == [(n, first) for n in before]


def test_rivals_that_time_ran_out_for_are_tried_by_the_next_job():
    outcomes = [3.0, 1.0, *[2.0] * (len(ATTENTIONS) - 2)]
    hurried, scripted = verdict_of(outcomes, seconds=0)[0], Scripted(outcomes)
    verdict = judge(scripted, torch.bfloat16, [Case("attention", True)], True, 60, hurried)
    assert (hurried.finished, verdict.finished) == (False, True)
    assert scripted.tried == ATTENTIONS[1:] and verdict.kernels().attention == ATTENTIONS[1]


def test_flash_attentions_own_rounding_passes_on_the_first_tokens_of_a_long_row():
    """The CPU's flash kernel in bfloat16. The other tokens are taken to be exact, and as small as at 16,384."""
    heads = Heads(64, 8, 128, False, None, True)
    case, cpu = AttentionCase("attention", True, heads, ((48,),), True), Device("cpu")
    for seed in range(5):
        sides = [case.prepare(Noise(cpu, torch.bfloat16, exact, cpu.generator(seed))) for exact in (False, True)]
        found, expected = (side.outputs(side.run())["the queries' gradient"] for side in sides)
        rest = torch.full((40_000, 128), 0.06)
        padded = (torch.cat([x.values.float().reshape(-1, 128), rest]) for x in (found, expected))
        assert mismatch("dq", *padded, found.unit, found.floor) is None


def test_a_gain_within_the_noise_of_timing_changes_nothing():
    assert verdict_of([1.0, *[0.99] * (len(ATTENTIONS) - 1)])[0].kernels().attention == ATTENTIONS[0]


@given(st.lists(outcomes, min_size=2, max_size=3))
def test_processes_agree_on_a_candidate_that_was_right_in_all(everyones):
    place = ATTENTIONS.index(agreed([verdict_of(each)[0] for each in everyones]).attention)
    assert all(isinstance(each[place], float) for each in everyones)


@given(st.sampled_from([torch.bfloat16, torch.float16]), st.integers(2, 2000), st.integers(16, 2000))
def test_rounding_passes_and_one_wrong_tile_of_any_tensor_does_not(dtype, rows, columns):
    exact, unit = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows)), precision(dtype)
    assert mismatch("x", exact.to(dtype), exact, unit) is None
    assert "x is off by 10" in mismatch("x", 1.1 * exact, exact, unit)
    for wrong in (0, torch.nan):
        spoilt = exact.to(dtype)
        spoilt[-1, -16:] = wrong
        assert mismatch("x", spoilt, exact, unit)


def test_the_cache_is_by_card_and_shape_and_damage_only_empties_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache, cases, verdict = (
        CardCache(H100),
        [Case("attention", True)],
        verdict_of(["wrong", *range(1, len(ATTENTIONS))])[0],
    )
    with cache.locked():
        cache.keep_verdict(torch.bfloat16, cases, verdict)
        cache.keep_verdict(torch.float16, cases, Verdict(False, {"norm": {"triton": Trial("no room", lasting=False)}}))
    assert CardCache(H100).verdict(torch.bfloat16, cases) == verdict
    assert cache.verdict(torch.float16, cases) is cache.verdict(torch.bfloat16, [Case("attention", False)]) is None
    assert CardCache(CARDS["h200"]).verdict(torch.bfloat16, cases) is None
    (saved,) = cache.folder.glob("*.json")
    for damage in ("", "[]", '{"timed": true, "trials": {"norm": 3}}'):
        saved.write_text(damage)
        assert cache.verdict(torch.bfloat16, cases) is None
    (cache.folder / "notes.txt").write_text("mine")
    cache.forget()
    assert [path.name for path in cache.folder.glob("[!.]*")] == ["notes.txt"]
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert CardCache(H100).folder != cache.folder


@pytest.fixture
def children(monkeypatch):
    """The checking processes that have been started."""
    started, popen = [], subprocess.Popen

    def watched(command, **options):
        process = popen(command, **options)
        started.extend([process] * (command[-1] == child.__name__))
        return process

    monkeypatch.setattr(subprocess, "Popen", watched)
    return started


@pytest.mark.gpu
def test_children_measure_and_judge_cold_none_starts_warm_and_a_resumed_run_keeps_its_kernels(
    children, tiny_model, tmp_path, monkeypatch
):
    def train(name, **fields):
        return cards.train("sft", tiny_model(**cards.SMALL), tmp_path / name, schedule="constant", **fields)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    planted = simcard.planted("norms.rotate", 0) if simcard.running() else torch.no_grad()
    with planted:
        whole = train("whole")
    assert len(children) == 2 and all(each.poll() is not None for each in children)
    assert cards.given_up(whole) == ({"rotary"} if simcard.running() else set())
    train("parts", max_steps=1)
    for verdict in tmp_path.glob("cache/**/verdict-*.json"):
        verdict.unlink()
    resumed = train("parts")
    assert len(children) == 2 and resumed.summary["kernels"] == whole.summary["kernels"]
    assert resumed.summary["fallbacks"] == whole.summary["fallbacks"]
    assert cards.apart(resumed, whole) <= (0 if simcard.running() else 0.1)


@pytest.mark.simulated
def test_where_no_child_can_start_or_nothing_can_be_cached_the_run_is_still_checked(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("sys.executable", str(tmp_path / "absent"))
    with simcard.planted("logprobs.terms", 1.1):
        assert cards.given_up(cards.train("sft", tiny_model(**cards.SMALL), tmp_path / "run")) == {"logprobs"}


@pytest.mark.gpu
def test_a_child_that_hangs_is_ended_and_the_fault_is_not_remembered(monkeypatch):
    hanging = child.Child(Bench(hardware.this_card(), 0, 2**30))
    hanging.ask("wait")
    monkeypatch.setattr(child, "PATIENCE", 0.2)
    started = time.monotonic()
    with pytest.raises(child.Died, match="hung") as died:
        hanging.ask("measured", 0, True)
    assert not died.value.lasting and time.monotonic() - started < 30


@pytest.mark.gpu
def test_timing_and_measuring_give_figures(monkeypatch):
    for name, value in {"SIDE": 128, "COPIED": 2**20, "SUSTAINED_SECONDS": 0.01}.items():
        monkeypatch.setattr(bench, name, value)
    card = hardware.this_card()
    measured = Bench(card, 0, card.memory).measured(0, True)
    assert all(0 < getattr(measured, name) != getattr(card, name) for name in ("flops", "bandwidth", "link", "context"))
    case = AttentionCase("attention", True, Heads(2, 1, 64, False, None, True), ((200,), (30,)), True)
    kernels = Verdict(True).kernels()
    assert Bench(card, 0, card.memory).trial(kernels, torch.float16, [case], True).seconds > 0
    assert Bench(card, 0, 0).trial(kernels, torch.float16, [case], True) == Trial()  # it has no room to be timed in


@pytest.mark.simulated
def test_only_a_job_long_enough_to_repay_it_is_timed_and_its_winners_run(tiny_model, tmp_path, monkeypatch):
    """The clock here prefers the twin of every operation."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.executable", str(tmp_path / "absent"))
    monkeypatch.setattr(card_api, "is_interpreted", lambda: False)
    monkeypatch.setattr(Bench, "measured", lambda self, *_: self.card)
    trial, timed = Bench.trial, []

    def clocked(self, kernels, dtype, cases, timing):
        timed.append(timing)
        found = trial(self, kernels, dtype, [case for case in cases if not case.large], False)
        seconds = 1.0 if kernels[cases[0].operation] == PLAIN else 2.0
        return Trial(found.fault, seconds if timing and any(case.large for case in cases) else None)

    monkeypatch.setattr(Bench, "trial", clocked)
    short = cards.train("sft", tiny_model(**cards.SMALL), tmp_path / "short")
    assert timed and not any(timed) and "norm" in short.summary["kernels"]
    monkeypatch.setattr(card_api, "REPAYS_TIMING", 0)
    long = cards.train("sft", tiny_model(**cards.SMALL), tmp_path / "long")
    assert timed[-1] and set(long.summary["kernels"]) <= {"graphs", "decode_graphs", "decode_attention"}
    assert not long.summary["fallbacks"] and cards.apart(long, short) < 0.3


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("family", "task", "fields", "plan"),
    [
        ("gemma2", "dpo", {"quantize": "fp8"}, None),
        ("llama", "grpo", {"quantize": "int8"}, None),
        ("qwen2", "sft", {"lora_dropout": 0.1}, Plan(256, kernels=True, captured=True)),
        pytest.param("qwen3", "ppo", {"tune": "full", "optimizer": "adamw_8bit"}, None, marks=pytest.mark.exhaustive),
        ("falcon", "classify", {"quantize": "nf4"}, None),
    ],
)
def test_a_run_launches_no_variant_of_a_kernel_that_was_not_checked(
    family, task, fields, plan, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.executable", str(tmp_path / "absent"))  # so that the check's launches are seen here
    checked, verdict = set(), card_api.Tryout.verdict

    def launched():
        return {(name, str(constants)) for name, constants in simcard.launches}

    def watched(*arguments):
        found = verdict(*arguments)
        checked.update(launched())
        simcard.launches.clear()
        return found

    monkeypatch.setattr(card_api.Tryout, "verdict", watched)
    model = tiny_model(family, **({"num_hidden_layers": 2} if family == "falcon" else cards.SMALL))
    run = cards.train(task, model, tmp_path / "run", plan, eval_fraction=0.2, **fields)
    assert not run.summary["fallbacks"] and launched() and not launched() - checked


def test_failures_with_one_cause_are_told_in_one_line():
    text = in_words([Fallback(name, "triton", "it failed (no ptxas)") for name in ("norm", "rotary")])
    assert text.count("no ptxas") == 1 and "RMS norms" in text and "rotary embeddings" in text
