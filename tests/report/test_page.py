"""report.html, read back by an HTML parser and compared with the run's own files."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import runs
from hypothesis import given
from hypothesis import strategies as st

import snugtune
from snugtune.api import reporting
from snugtune.engine.loop import Loop
from snugtune.report import charts
from snugtune.report.page import Page
from snugtune.spec.sizes import show_size

HOSTILE = '<script>alert(1)</script>"><img src=x>'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.rows, self._cell = [], "", [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._cell = True

    def handle_endtag(self, tag):
        self._cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._cell:
            self.rows[-1][-1] += data

    def curves(self):
        found = (attributes["points"] for tag, attributes in self.tags if tag == "polyline")
        return [np.array([point.split(",") for point in points.split()], float) for points in found]


@pytest.fixture(scope="module")
def classified(tiny_model, tmp_path_factory):
    """A finished run, its Page, and the page's text before each update."""
    rows = [{"text": f"{HOSTILE} {n}", "label": (HOSTILE, "a\x1b[2Jb", "plain")[n % 3]} for n in range(30)]
    out, pages, seen, update = tmp_path_factory.mktemp("page") / "<i>run", [], [], Loop._update

    def watched(loop, *arguments):
        pages.append(loop.listener.reporter.page)
        seen.append((out / "report.html").read_text())
        loop.listener.reporter._due = 0 if len(seen) == 2 else float("inf")
        update(loop, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "_update", watched)
        run = snugtune.train(model=tiny_model(), data=rows, out=out, max_steps=4, eval_fraction=0.3, batch_size=4)
    return run, pages[0], seen


def page_of(run):
    return Parsed((run.path / reporting.PAGE).read_text())


def test_users_text_stays_text_and_nothing_is_fetched(classified):
    run = classified[0]
    page = page_of(run)
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert HOSTILE in page.text
    assert "<i>run" in page.text
    assert "\x1b" not in page.text
    assert str(run.path.parents[1]) not in page.text


def test_it_shows_the_runs_figures(classified):
    run = classified[0]
    page, losses = page_of(run), [line["loss"] for line in run.metrics if "loss" in line]
    assert np.corrcoef(page.curves()[0][:, 1], losses)[0, 1] < -0.999  # y grows downwards
    assert f"{run.summary['eval_accuracy']:.1%}" in page.text
    assert f"{show_size(run.summary['predicted_peak_bytes'])} predicted" in page.text
    assert "30 rows: median" in page.text
    counts = run.summary["eval_confusion"]["plain"]
    scores, row = (row for row in page.rows if row[0] == "plain")
    assert scores[-1] == f"{run.summary['eval_per_class']['plain']['f1']:.2f}"
    assert row[1:] == [str(counts.get(label, "")) for label in (HOSTILE, "a\x1b[2Jb", "plain")]
    for compared in json.loads((run.path / reporting.COMPARISON).read_text())["rows"]:
        assert any(row[0] == compared["prompt"] and row[2].endswith(compared["after"][-5:]) for row in page.rows)


def test_it_is_refreshed_while_training_but_only_when_due(classified):
    run, _, seen = classified
    assert [re.search(r"update (\d) of 4", html)[1] for html in seen] == ["0", "0", "2", "2"]
    assert all('http-equiv="refresh"' in html for html in seen)
    assert 'http-equiv="refresh"' not in (run.path / reporting.PAGE).read_text()


def test_a_long_run_makes_a_small_page_that_keeps_its_spikes(classified, tmp_path):
    short, updates = classified[1], 100_000
    labels = [f"class {n}" for n in range(77)]
    page = Page(short.job, updates, short.report, short.description | {"labels": labels}, [])
    for step in range(1, updates + 1):
        page.add({"step": step, "loss": 90.0 if step == 54_321 else 1 / step})
    confusion = {label: {label: 5, labels[0]: 1} for label in labels} | {"class 9": {"class 3": 4}}
    page.add({"step": updates, "eval_loss": 0.5, "eval_accuracy": 0.8, "eval_confusion": confusion})
    samples = [{"step": n, "query": "q", "response": f"<b>{n}", "reward": 0.5, "held_out": False} for n in range(9999)]
    html = page.render("finished", 1, runs.write(tmp_path / "samples.jsonl", samples))
    parsed = Parsed(html)
    assert len(html) < 40_000
    assert len(parsed.curves()[0]) == charts.POINTS
    assert ">100</text>" in html  # the axis reaches the spike
    assert ["class 9", "class 3", "4"] in parsed.rows
    assert [row[2] for row in parsed.rows if row[1] == "q"] == [f"<b>{n}" for n in (0, 1, 2, 9996, 9997, 9998)]


@given(st.lists(st.floats(-(2.0**40), 2.0**40, width=32), min_size=1, max_size=5))
def test_every_point_is_inside_its_chart(values):
    curve = charts.Curve(len(values))
    for step, value in enumerate(values, 1):
        curve.add(step, value)
    chart = charts.line_chart(len(values), {"train": curve})
    points = np.array([point.split(",") for point in chart["lines"][0]["path"].split()], float)
    assert ((points >= (charts.LEFT, charts.TOP)) & (points <= (charts.RIGHT, charts.BOTTOM))).all()
    assert 2 <= len(chart["levels"]) <= 7
