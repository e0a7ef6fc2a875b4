"""The dashboard's charts and plots, in a real browser."""

import math
import re

import numpy as np
import pytest
import redpoll
from browser import opened
from clients import APP, began, held
from dashboards import (
    INK,
    chart,
    colour_of,
    drag,
    point_at,
    record_labels,
    run_row,
    serve,
    shows_rounds,
    simulate,
    value_labels,
)
from fleets import Fleet
from helpers import history, wait_until, write_history
from playwright.sync_api import expect


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


def write_metric(name, values):
    """A run whose `train.x` has these values. None leaves it out of a round."""
    metrics = ({} if x is None else {"train.x": None if math.isnan(x) else x} for x in values)
    write_history(f"runs/{name}", ({"metrics": x} for x in metrics))


def values(chart):
    return chart.locator(".value")


@pytest.mark.slow
def test_runs_share_a_chart(fleet, browser):
    simulate("one", "--config=x=1"), simulate("sweep/two", "--config=x=2", rounds=5)
    with opened(browser, serve(fleet)) as page:
        lines = values(chart(page, "train.x"))
        expect(lines).to_have_text(["sweep/two 2", "one 1 (round 3)"])
        for name, rounds in [("one", 3), ("sweep/two", 5)]:
            ink = chart(page, "train.x").evaluate(INK, [colour_of(run_row(page, name)), 5])
            assert [bool(x) for x in ink[1::2]] == [n < rounds for n in range(1, 5)]
        page.get_by_label("sweep/two", exact=True).uncheck()
        expect(lines).to_have_text(["one 1"])


@pytest.mark.slow
def test_the_first_models_score_starts_its_curve(fleet, browser):
    simulate("one", "--evaluate-first")
    [title] = history("runs/one")[0]["metrics"]
    with opened(browser, serve(fleet)) as page:
        shows_rounds(chart(page, title), 0, 3)
        page.locator("#round-number").fill("0")
        expect(page.locator("#round-summary")).to_contain_text("Round 0:")


@pytest.mark.slow
def test_live_charts_follow_their_run_and_keep_one_zoom(fleet, browser):
    holds = [held("0-4"), held("0-10")]
    run = fleet.start("run", "app.py", "--clients=1", "--rounds=20", "--out=runs/live")
    began("0-4")
    with opened(browser, serve(fleet)) as page:
        record_labels(page)
        one, other = chart(page, "train.round"), chart(page, "train.calls")
        shows_rounds(one, 1, 3)
        holds[0].unlink()
        shows_rounds(one, 1, 9), shows_rounds(other, 1, 9)
        drag(other, 0.25, 0.75)
        shows_rounds(one, 3, 7), shows_rounds(other, 3, 7)
        expect(page.get_by_label("latest")).to_be_checked()

        holds[1].unlink(), run.ends(0)
        expect(page.locator("#round-number")).to_have_value("20")
        page.get_by_label("log scale").check(), shows_rounds(one, 3, 7)
        page.get_by_label("log scale").uncheck(), shows_rounds(one, 3, 7)
        other.locator(".u-over").dblclick()
        shows_rounds(one, 1, 20)
        expect(page.get_by_label("latest")).to_be_checked()
        # The metric is the round's number, so its axis has followed too.
        assert value_labels(one)[-1] == "20"


def test_a_value_stands_only_under_its_own_round(fleet, browser):
    write_metric("nan", [5, 5, 5, 5, 5, 5, 5, math.nan, math.nan, math.nan])
    write_metric("short", [1, 1, 1, 1, 0])
    with opened(browser, serve(fleet) + "?run=nan&run=short&log=true") as page:
        drawn = chart(page, "train.x")
        expect(values(drawn)).to_have_text(["nan NaN/∞", "short 0 (round 5)"])
        for number, texts in {
            4: ["5", "1"],
            5: ["5", "0"],
            6: ["5", "\N{EN DASH}"],
            9: ["NaN/∞", "\N{EN DASH}"],
        }.items():
            point_at(drawn, (number - 1) / 9, 0.2)
            expect(drawn.locator(".readout .quiet")).to_have_text(f"round {number}")
            expect(values(drawn).locator("b")).to_have_text(texts)


def test_gaps_are_not_bridged_and_what_cannot_be_drawn_is_marked(fleet, browser):
    write_metric("gaps", [3, 3, math.nan, 3, 3, None, 3, 0, 3, 3])
    write_metric("sparse", [None, 5, None, 5, None, 5, None, None, None, 5])
    write_metric("other", [9] * 10)
    with opened(browser, serve(fleet) + "?run=gaps&run=sparse&run=other&log=true") as page:
        drawn = chart(page, "train.x")
        expect(values(drawn)).to_have_count(3)
        gaps, sparse = (
            drawn.evaluate(INK, [colour_of(run_row(page, name)), 10]) for name in ("gaps", "sparse")
        )
    assert [n for n, ink in enumerate(gaps[1::2], 1) if ink] == [1, 4, 9]
    not_a_number, missing, alone, zero = (gaps[2 * (n - 1)] for n in (3, 6, 7, 8))
    assert min(not_a_number) > 0.9 and not missing and alone and max(zero) < 0.1
    # A metric of every second round is one line, but for the round that it has missed.
    assert [n for n, ink in enumerate(sparse[1::2], 1) if ink] == [2, 3, 4, 5] and sparse[-1]


def test_a_short_run_beside_a_long_one(fleet, browser):
    write_metric("long", [1] * 3000), write_metric("short", [2] * 20)
    with opened(browser, serve(fleet)) as page:
        drawn = chart(page, "train.x")
        page.locator("#legend").get_by_text("short").click()
        shows_rounds(chart(page, "seconds a round"), 1, 20), shows_rounds(drawn, 1, 20)
        for name, across, down, number in [("short", 1, 0.1, 20), ("long", 0, 0.9, 1)]:
            point_at(drawn, across, down), page.mouse.down(), page.mouse.up()
            expect(page.locator("#round-run")).to_have_value(name)
            expect(page.locator("#round-summary")).to_contain_text(f"Round {number}:")
        page.get_by_role("button", name="All rounds").click()
        page.get_by_label("from").fill("2990")
        shows_rounds(drawn, 2990, 3000)
        page.get_by_label("from").fill("9" * 17)
        shows_rounds(drawn, 3000, 3000)


@pytest.mark.parametrize(
    "ends", [(0.9999, 0.99992), (1e9, 1e9 + 4), (-3e-40, 5e-40), (1e25, 4e25), (-1e308, 1.7e308)]
)
def test_ticks_are_distinct_and_true(fleet, browser, ends):
    write_metric("one", [ends[0], ends[0] / 2 + ends[1] / 2, ends[1]])
    with opened(browser, serve(fleet)) as page:
        record_labels(page)
        drawn = chart(page, "train.x")
        wait_until(lambda: value_labels(drawn), 30)
        ticks = [float(text) for text in value_labels(drawn)]
        assert float(values(drawn).locator("b").text_content()) == ends[1]
    margin = ends[1] / 10 - ends[0] / 10
    assert len(ticks) > 1 and ticks == sorted(set(ticks))
    assert ends[0] - margin <= ticks[0] and ticks[-1] <= ends[1] + margin


@pytest.mark.slow
def test_bytes_and_staleness(fleet, browser):
    flags = ["--config=size=5000", "--compress=int8", "--asynchronous=every=2,concurrency=6"]
    simulate("one", *flags, rounds=6)
    last = history("runs/one")[-1]
    up, down = (f"{last[way] / 1000:.3g}\xa0kB" for way in ("bytes_up", "bytes_down"))
    assert up != down and max(last["staleness"]) > 0
    with opened(browser, serve(fleet)) as page:
        expect(page.locator("#round-summary")).to_contain_text(f"{up} up, {down} down")
        for title, value in [
            ("bytes up", f"{last['bytes_up'] / 1000:.4g}\xa0kB"),
            ("highest staleness", str(max(last["staleness"]))),
            ("mean staleness", f"{np.mean(last['staleness']):.4g}"),
        ]:
            expect(values(chart(page, title)).locator("b")).to_have_text(value)
        name, steps = last["clients"][0], last["staleness"][0]
        row = page.locator("#clients .client").filter(has_text=re.compile(rf"^{name}\D"))
        expect(row.locator(".tag.staleness")).to_contain_text(f"staleness {steps}")


def shares_of(polyline):
    """Its points as shares of the axes, whose ends are those of the grid's lines."""
    grid = polyline.locator("xpath=../*[name()='line']").evaluate_all(
        "all => all.map(it => ['x1', 'x2', 'y1'].map(name => Number(it.getAttribute(name))))"
    )
    (left, right, bottom), (_, _, top) = grid[0], grid[-1]
    points = np.array([x.split(",") for x in polyline.get_attribute("points").split()], float)
    return (points - [left, bottom]) / [right - left, top - bottom]


def test_pooled_metrics_are_plotted(fleet, browser):
    app, m = redpoll.App(), redpoll.metrics
    app.train(lambda model, ctx: (model, 1))

    @app.evaluate
    def evaluate(model, ctx):
        rng = np.random.default_rng(ctx.index)
        sick, x = rng.random(200) < 0.4, rng.random(200)
        scores = (x + sick / 2) / 1.5
        pooled = {
            "auc": m.AUC(sick, scores, bins=64),
            "no_positives": m.AUC([False], [0.5]),
            "classes": m.Confusion(
                np.where(sick, "<ill>", "well"),
                np.where(scores > 0.6, "<ill>", "well"),
                ["well", "<ill>"],
            ),
            "age": m.Histogram(100 * x**2, [-math.inf, 10, 20, 50, 90]),
            "alive": m.Survival(np.ceil(10 * x), sick, range(1, 11)),
            "ward": m.Counts(["a", "b", "b"]),
            "mean": m.Moments(x),
        }
        return redpoll.Score(200, pooled)

    settings = {"model": np.zeros(1), "evaluate_every": 2, "runner": redpoll.LocalRunner(0)}
    _, scored, _ = redpoll.Run(app, 3, out="runs/one", **settings).rounds(3)
    pooled = {name.split(".")[1]: metric for name, metric in scored.pooled.items()}
    with opened(browser, serve(fleet)) as page:
        plots = {name: page.locator(f'.plot[data-title="evaluate.{name}"]') for name in pooled}
        expect(plots["auc"]).to_contain_text(f"from round 2 · AUC {pooled['auc'].area:.4g}")
        expect(plots["no_positives"]).to_contain_text("needs both")
        roc = shares_of(plots["auc"].locator(".curve"))
        assert pytest.approx(np.array(pooled["auc"].curve), abs=1e-3) == roc.T
        steps = shares_of(plots["alive"].locator(".curve"))[2::2]
        assert steps[:, 1] == pytest.approx(pooled["alive"].curve, abs=1e-3)
        assert steps[:, 0] == pytest.approx(np.arange(1, 11) / 10, abs=1e-3)
        bins, (below, *counts) = (
            shares_of(plots["age"].locator(".bins"))[1::4],
            pooled["age"].counts,
        )
        assert bins[:, 1] / bins[:, 1].max() == pytest.approx(counts / max(counts), abs=1e-3)
        assert bins[:, 0] == pytest.approx([0, 1 / 8, 4 / 8], abs=1e-3)
        expect(plots["age"]).to_contain_text(f"{below} below · {pooled['age'].above} above")
        expect(plots["classes"].locator("td")).to_have_text(
            list(map(str, pooled["classes"].matrix.flat))
        )
        expect(plots["classes"].locator("th").last).to_have_text("<ill>")
        expect(plots["ward"].locator("tr")).to_have_text(["b6", "a3"])
        expect(plots["mean"]).to_have_count(0)
        page.locator("#round-number").fill("1")
        expect(page.locator(".plot")).to_have_count(0)
