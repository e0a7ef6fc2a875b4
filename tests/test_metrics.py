"""One client's bad number costs neither the round nor the others' numbers."""

import math
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import redpoll
import torch
from clients import APP
from fleets import Fleet
from helpers import f32, history
from redpoll import Run, Score
from test_run import INLINE, app_of


def best():
    return redpoll.load("out/best.safetensors")["w"][0]


def one_up(model, ctx):
    return {"w": model["w"] + 1}, 1


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_metric_that_is_not_finite_is_left_out_of_the_mean(bad, caplog):
    def evaluate(model, ctx):
        return Score(1, {"loss": bad if ctx.index == 7 else ctx.index / ctx.round, "all": bad})

    app = app_of(train=one_up, evaluate=evaluate)
    *_, last = Run(app, 10, keep_best="evaluate.loss:min", out="out", runner=INLINE).rounds(2)
    assert last.metrics["evaluate.loss"] == pytest.approx(38 / 9 / 2)
    assert repr(last.metrics["evaluate.all"]) == repr(bad)
    assert repr(last.client_metrics["7"]["evaluate.loss"]) == repr(bad)
    assert "round 2: evaluate.loss is NaN or infinite at client 7; its mean is" in caplog.text
    assert best() == 2


def test_aggregation_alone_does_the_same():
    updates = [(f32(1), 1, {"loss": math.nan}), (f32(1), 3, {"loss": 2, "by_class": [4, 5]})]
    with pytest.warns(UserWarning, match=r"update 0 has metrics that are NaN or infinite \(loss\)"):
        assert redpoll.aggregate(updates).metrics == {"loss": 2, "by_class.0": 4, "by_class.1": 5}
    with pytest.warns(UserWarning, match="the update of a has"):
        redpoll.Aggregator().contribute("a", updates[0])


@pytest.mark.parametrize(
    ("trouble", "quorum", "winner", "words"),
    [
        (lambda ctx: 1 / (ctx.index < 2), 1, 3, "2 of 3 clients evaluated, and the quorum is 3"),
        (lambda ctx: 1 / (ctx.index < 2), 0.6, 2, "went on despite"),
        (lambda ctx: math.nan if ctx.index else 1, 1, 3, "finite at only 1 of 3 clients"),
    ],
)
def test_a_score_of_too_few_clients_is_not_the_best(trouble, quorum, winner, words, caplog):
    def evaluate(model, ctx):
        factor = trouble(ctx) if ctx.round == 2 else 1
        return Score(1, {"loss": factor * [1, 1, 100][ctx.index] / ctx.round})

    settings = {"keep_best": "evaluate.loss:min", "quorum": quorum, "runner": INLINE}
    list(Run(app_of(train=one_up, evaluate=evaluate), 3, out="out", **settings).rounds(3))
    assert best() == winner and words in caplog.text


def test_a_site_gives_no_score_without_its_quorum():
    with Fleet(app=APP.replace('{"w": model["w"][0]}', '{"w": 1 / ctx.index}')) as fleet:
        run = fleet.run("--clients=site", "--rounds=1")
        fleet.start("run", "app.py", "--join", fleet.join, "--name=site", "--clients=2", "-osite")
        run.ends(0)
    [line] = history("out")
    assert "evaluate.w" not in line["metrics"] and "RoundFailed" in line["failures"]["site"]


@pytest.mark.parametrize("hook", ["train", "evaluate", "test"])
def test_lists_are_flattened_and_the_rest_is_skipped_with_one_warning(hook, caplog):
    odd = {"one": torch.ones(1), "none": None, "text": "good", "path": Path(), "mixed": [7, "x"]}
    metrics = {"loss": torch.tensor(0.5), "by_class": [0.25, (1, np.float32(2))], **odd}
    give = {
        "train": lambda model, ctx: (model, 1, metrics),
        "evaluate": lambda model, ctx: Score(1, metrics),
        "test": lambda model, ctx: metrics,
    }
    *_, last = Run(app_of(**{hook: give[hook]}), 2, runner=INLINE).rounds(3)
    expected = {"loss": 0.5, "by_class.0": 0.25, "by_class.1.0": 1, "by_class.1.1": 2, "mixed.0": 7}
    own = {name: x for name, x in last.metrics.items() if name.startswith(hook)}
    assert own == {f"{hook}.{name}": x for name, x in expected.items()} and not last.failures
    for name in ("one", "none", "text", "path", "mixed.1"):
        assert caplog.text.count(f"metric {name} is") == 1
    assert ("the coordinator" if hook == "test" else "2 clients (0, 1)") in caplog.text


MANY = """
    import numpy as np, redpoll
    app = redpoll.App()
    app.init(lambda ctx: np.zeros(1))

    @app.train
    def train(model, ctx):
        count, length = [(0, 1), (100_000, 9), (5_000, 1), (9, 10**6)][ctx.index]
        more = {f"a{n:0{length}}": 1 for n in range(count)}
        return model + 1, 1, {"loss": ord(ctx.client), **more}
"""


def test_too_many_metrics_cost_only_that_clients_metrics():
    with Fleet(app=MANY) as fleet:
        run = fleet.run("--clients=a,b,c,d", "--rounds=1")
        for name in "abcd":
            fleet.worker(name, waits=False)
        printed = run.ends(0)
        dashboard = fleet.start("dashboard", "out", "--listen=127.0.0.1:0")
        with urllib.request.urlopen(dashboard.says(r"http://[\d.:]+")[0] + "/metrics") as page:
            assert b'metric="train.loss"' in page.read()
    [line] = history("out")
    assert line["clients"] == list("abcd") and line["metrics"]["train.loss"] == ord("b")
    assert "client b are left out: there are 100001 metrics, and the limit is 10000" in printed
    assert "client d are left out: the metrics' names take" in printed
    assert "train.loss 98" in printed and len(printed) < 5000


def test_a_strategy_sees_each_clients_metrics():
    def least_loss(model, updates, state, round):
        return min(updates, key=lambda update: update.metrics["loss"]).model

    redpoll.strategies.register("least-loss", least_loss)
    app = app_of(train=lambda model, ctx: ({"w": f32(ctx.index)}, 1, {"loss": abs(ctx.index - 1)}))
    [r] = Run(app, 3, strategy="least-loss").rounds(1)
    assert r.model == {"w": 1}


@pytest.mark.parametrize(("honest", "huge"), [(1, 3e38), (5000, 3e38)])
def test_only_the_huge_update_is_refused_beside_clients_that_change_nothing(honest, huge):
    steps = [0, 0, 0, honest, honest, huge]
    app = app_of(train=lambda model, ctx: ({"w": model["w"] + f32(steps[ctx.index])}, 1))
    [r] = Run(app, 6, strategy="fedadam", quorum=0.5, runner=INLINE).rounds(1)
    assert list(r.failures) == ["5"] and "far from the rest" in r.failures["5"]


@pytest.mark.parametrize("result", [{"other": f32(0)}, {"w": f32(np.nan)}])
@pytest.mark.parametrize("step", [1, 500])
def test_a_strategys_own_error_blames_no_client(result, step):
    redpoll.strategies.register("wrong", lambda model, updates, state, round: result)
    app = app_of(train=lambda model, ctx: ({"w": f32(step * (ctx.index > 2))}, 1))
    with pytest.raises(redpoll.BadValue, match="the strategy's result is refused"):
        list(Run(app, 6, strategy="wrong", runner=INLINE).rounds(1))
