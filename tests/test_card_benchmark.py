"""benchmarks/card.py's parts, with steps that only pretend to measure."""

import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
WELL, HANG = """print('{"ok": true}')""", "import time; time.sleep(60)"


@pytest.fixture
def card(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    yield importlib.import_module("card")
    for path in BENCHMARKS.glob("*.py"):  # their names are common ones
        if Path(getattr(sys.modules.get(path.stem), "__file__", None) or "") == path:
            del sys.modules[path.stem]


@pytest.fixture
def step(card):
    return lambda name, code=WELL, seconds=10: card.Step(name, "fake", seconds, [sys.executable, "-IS", "-c", code])


@pytest.fixture
def part(card, tmp_path):
    """part(groups, seconds) runs one, as a new call would, and gives each step's outcome in order."""

    def run(groups, seconds=100):
        journal = card.Journal(tmp_path)
        lines = card.run_part(groups, journal, time.monotonic() + seconds, {"part": journal.next_part()})
        return [(line["step"], line["outcome"]) for line in lines]

    return run


def test_a_part_stops_before_a_group_that_would_not_fit_and_the_next_goes_on(step, part, tmp_path):
    groups = [[step("a")], [step("b")], [step("ours", seconds=40), step("peer", seconds=40)], [step("c")]]
    assert part(groups, 60) == [("a", "ok"), ("b", "ok")]
    before = (tmp_path / "results.jsonl").read_text()
    assert part(groups, 60) == [("ours", "ok"), ("peer", "ok"), ("c", "ok")]
    assert part(groups, 60) == []
    assert (tmp_path / "results.jsonl").read_text().startswith(before)


def test_steps_that_go_wrong_are_recorded_and_not_tried_again(card, step, part, tmp_path):
    codes = ["raise ValueError('no luck\\nat all')", "import os; os.kill(os.getpid(), 9)", "print('words')"]
    groups = [[step(str(number), code)] for number, code in enumerate([*codes, WELL.replace("true", "false"), WELL])]
    assert [outcome for _, outcome in part(groups)] == ["crashed", "crashed", "crashed", "failed", "ok"]
    lines = card.Journal(tmp_path).latest()
    assert (lines["0"]["last_words"], lines["1"]["status"]) == ("ValueError: no luck", -9)
    assert "at all" in (tmp_path / "log.txt").read_text()
    assert part(groups) == []


def test_a_hang_is_ended_with_its_children_and_leaves_its_peer_time(card, step, part, tmp_path):
    parent = f"import subprocess, sys; print(subprocess.Popen([sys.executable, '-ISc', {HANG!r}]).pid, flush=True); "
    started = time.monotonic()
    assert part([[step("ours", parent + HANG), step("peer")]], 4) == [("ours", "timed out"), ("peer", "ok")]
    assert time.monotonic() - started < 4
    pid = int(card.Journal(tmp_path).latest()["ours"]["last_words"])
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.process_iter() if each.pid == pid)


def test_a_hang_does_not_take_the_whole_part(step, part):
    assert part([[step("a")], [step("b", HANG, 0.1)], [step("c")]]) == [("a", "ok"), ("b", "timed out"), ("c", "ok")]


def test_a_group_that_the_end_of_a_part_cuts_off_runs_again_whole(step, part):
    groups = [[step("a")], [step("ours", seconds=0.4), step("peer", HANG, 0.8)]]
    assert part(groups, 2.3) == [("a", "ok"), ("ours", "ok"), ("peer", "postponed")]
    assert part(groups, 1.2) == [("ours", "ok"), ("peer", "timed out")]
    assert part(groups) == []


def test_a_peer_that_is_added_later_is_timed_beside_a_new_run_of_ours(step, part, tmp_path):
    part([[step("ours")]])
    with (tmp_path / "results.jsonl").open("a") as file:
        file.write('{"part": 1, "step": "torn')
    groups = [[step("ours"), step("peer")]]
    assert part(groups) == [("ours", "ok"), ("peer", "ok")]
    assert part(groups) == []


def test_the_stages_come_in_order_and_each_workload_is_with_its_peers(card):
    groups, _ = card.planned(card.parse(["--unsloth", sys.executable]), [])
    assert list(dict.fromkeys(group[0].stage for group in groups)) == ["check", "tests", "speed", "memory", "grpo"]
    assert all(sum(step.seconds for step in group) < card.PART_SECONDS < 9 * 60 for group in groups)
    beside = {step.name: {each.name for each in group} for group in groups for step in group}
    for name, (_, _, peers) in card.speed.WORKLOADS.items():
        assert name == "small" or {f"unsloth {peer}" for peer in peers} <= beside[name]
    assert card.chosen(groups, "speed", [])[0][0].name == "llama-fp8"
    assert [group[0].name for group in card.chosen(groups, "tests", ["check", "llama"])] == ["llama-fp8"]


def test_a_timing_whose_loss_did_not_fall_is_not_in_the_table(card):
    result = {"tokens_per_second": 12345, "reserved_bytes": 1, "measured_peak_bytes": 1, "predicted_peak_bytes": 1}
    result |= {"kernel_check": {}, "first_update_seconds": 1, "kernels": {}, "fallbacks": [], "loss": [5, 6]}

    def text(learned):
        line = {"step": "qwen3", "stage": "speed", "part": 1, "seconds": 1, "outcome": "ok" if learned else "failed"}
        label = {"card": "H100", "torch": "2", "meaningless": "the card is simulated"}
        return card.summary(label, {"qwen3": line | {"result": result | {"learned": learned}}}, [], [])

    assert "12,345" in text(True) and "meaningless, since the card is simulated" in text(True)
    assert "12,345" not in text(False) and "its timing does not count" in text(False)


def test_pytests_lines_are_read_from_a_run_that_was_stopped(card):
    printed = "tests/a.py::one[x y] PASSED [ 1%]\ntests/a.py::two \n[gw1] [ 2%] FAILED tests/a.py::two \ntests/a.py::3 "
    result = card.read_pytest(printed, None)
    assert (result["ok"], result["counts"], result["failed"]) == (
        False,
        {"passed": 1, "failed": 1},
        ["tests/a.py::two"],
    )
    unread = "ERROR tests/b.py\n"
    assert card.read_pytest("E   ModuleNotFoundError: No module named 'trl'\n" + unread, 1)["ok"]
    assert not card.read_pytest("E   NameError: x\n" + unread, 1)["ok"]


def test_with_no_card_it_says_so(tmp_path):
    command = [sys.executable, BENCHMARKS / "card.py", "--out", tmp_path / "out"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "SIMULATED_CARD": ""}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert (done.returncode, "There is no card here" in done.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


def test_only_its_own_models_give_way_and_only_on_a_full_disk(card, monkeypatch, tmp_path):
    for name in ("gpt2-all", "mine"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(card, "LARGEST_MODEL", 0)
    card.make_room(tmp_path, "llama3-8b")
    assert (tmp_path / "gpt2-all").exists()
    monkeypatch.setattr(card, "LARGEST_MODEL", 2**70)
    card.make_room(tmp_path, "llama3-8b")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_step_that_lacks_a_package_is_left_out(card, step, monkeypatch):
    monkeypatch.setitem(card.NEEDS, "peer", ("json", "a_package_that_is_not_there"))
    ours = step("ours")
    assert card.runnable([[ours, step("peer")], [step("peer")]]) == (
        [[ours]],
        {"peer": ["a_package_that_is_not_there"]},
    )
