"""Calls outside of rounds: `ask`, `evaluate`, `cross_evaluate`, the commands, and `ctx.server`."""

import json
import pickle
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import redpoll
from helpers import REDPOLL, command, history, write
from redpoll._loading import app as load_app

APP = """
    from pathlib import Path
    import numpy as np, redpoll
    from redpoll import metrics

    app = redpoll.App()

    @app.query
    def describe(value, ctx):
        ctx.state["asked"] = True
        ages = [20 + ctx.index, 60.5]
        return {"rows": 2, "age": metrics.Histogram(ages, range(121)), "table": np.eye(2)}

    @app.query(name="eval")
    def anything(code, ctx):
        return eval(code)

    @app.init
    def init(ctx):
        with Path("inits").open("a") as file:
            file.write(".")
        if ctx.config.get("asks"):
            ctx.server.config["rows"] = ctx.server.ask("describe").sum()["rows"]
            ctx.server.state["from"] = "init"
            exec(ctx.config.get("in_init", ""))
        return (np.zeros(1), np.zeros(2))

    @app.train
    def train(model, ctx):
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        return [x + ctx.index + 1 for x in model], 1

    @app.evaluate
    def evaluate(model, ctx):
        assert isinstance(model, tuple)
        scores = {"gap": abs(model[0][0] - ctx.index), "n": metrics.Counts([ctx.client])}
        return redpoll.Score(ctx.index + 1, scores)
"""


@pytest.fixture
def new_run():
    app = load_app(write("app.py", APP))
    return lambda workers=0, **more: redpoll.Run(
        app, 3, runner=redpoll.LocalRunner(workers), **more
    )


def test_a_query_needs_no_model_and_no_train():
    app = redpoll.App()
    app.query(lambda value, ctx: value * ctx.index or None, name="times")
    run, before = redpoll.Run(app, ["c", "b", "a"]), psutil.Process().children()
    replies = run.ask("times", 10)
    assert psutil.Process().children() == before
    assert run.ask("times", 1, clients=["a"]) == {"a": 2} and run.model is None
    del run
    assert list(replies.items()) == [("a", 20), ("b", 10)] and replies.sum() == 30
    with pytest.raises(redpoll.BadValue, match="no train hook"):
        list(redpoll.Run(app, 1).rounds(1))


def test_large_replies_outlast_their_workers(new_run):
    replies = new_run(2).ask("eval", "np.full(4_000_000, ctx.index + 0.5)")
    assert (replies.sum() == 4.5).all() and (replies["2"] == 2.5).all()


@pytest.mark.parametrize(
    ("code", "total"),
    [
        ("[1, 2.5, True, None]", [3, 7.5, 3, None]),
        ("[0, np.int64(2**60), np.float32(0.5)][min(ctx.index, 1)]", 2**61),
        ("{'a': (np.float32(0.5),), 7: {}}", {"a": (1.5,), 7: {}}),
        ("dict(sorted({'a': 1, 'b': 2}.items(), reverse=ctx.index == 1))", {"a": 3, "b": 6}),
        ("np.array([True, ctx.index > 0])", np.array([3, 2])),
        ("np.float32([[2**24, 1, 1][ctx.index]])", np.float32([2**24 + 2])),
        ("np.array([100], ['u1', 'i1', 'u8'][ctx.index])", np.array([300])),
        ("np.uint64(2**60 + 1)", 3 * 2**60 + 3),
    ],
)
def test_sums(new_run, code, total):
    assert repr(new_run().ask("eval", code).sum()) == repr(total)


@pytest.mark.parametrize(
    "code", ["[2**62]", "[np.array([2**62])]", "[np.float32([2e38])]", "[1e308]"]
)
def test_a_sum_that_overflows_is_refused(new_run, code):
    with pytest.raises(redpoll.BadValue, match=r"the sum\[0\] overflows"):
        new_run().ask("eval", code).sum()


@pytest.mark.parametrize(
    ("huge", "usual"),
    [
        ("2**63 - 1", "1"),
        ("np.array([2**63 - 1])", "np.array([1])"),
        ("np.float16([65504])", "np.float16([9])"),
    ],
)
def test_an_outlier_that_overflows_the_sum_costs_only_its_client(new_run, huge, usual):
    replies = new_run(quorum=0.5).ask("eval", f"[{huge} if ctx.index == 1 else {usual}]")
    assert replies.sum() == [2 * eval(usual)] and list(replies.failures) == ["1"]
    assert "is far larger than the rest, and with it the sum[0] overflows" in replies.failures["1"]


def test_histograms_with_other_edges_cost_only_their_client(new_run, caplog):
    code = "{'age': metrics.Histogram([1], [0, 2, 4 + (ctx.index == 0)])}"
    cause = 'its value["age"] has other edges: 5, expected 4'
    with pytest.raises(redpoll.RoundFailed, match="query eval failed: 2 of 3") as failed:
        new_run().ask("eval", code).sum()
    assert list(failed.value.failures) == ["0"] and cause in str(failed.value)
    replies = new_run(quorum=0.5).ask("eval", code)
    assert replies.sum()["age"].counts.tolist() == [2, 0] and list(replies) == ["1", "2"]
    assert cause in replies.failures["0"] and cause in caplog.text


def test_a_result_that_can_not_be_sent_costs_only_its_client(new_run, caplog):
    replies = new_run(quorum=0.5).ask("eval", "{1} if ctx.index == 1 else 1")
    assert replies.sum() == 2 and "its value is a set" in replies.failures["1"]
    assert "query eval went on despite" in caplog.text


def test_they_see_state_and_change_none(new_run):
    run, states = new_run(2, out="out", keep_best="evaluate.gap:max"), []
    for r in run.rounds(3):
        workers = {process.pid for process in psutil.Process().children()}
        run.ask("describe"), run.cross_evaluate()
        assert run.evaluate().metrics["gap"] == r.metrics["evaluate.gap"]
        assert set(run.ask("eval", "__import__('os').getpid()").values()) <= workers
        states.append(run.ask("eval", "ctx.state")["0"])
    assert states == [{"calls": calls} for calls in (1, 2, 3)]
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    best = run.evaluate("best.safetensors")
    run.cross_evaluate(), run.ask("describe")
    assert {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == before
    assert (best.samples, best.metrics["n"], best["2"].metrics["gap"]) == (6, 3, 4)
    assert best.pooled["n"].counts == {"0": 1, "1": 1, "2": 1}


def test_what_looks_like_a_mistake_is_warned_of(new_run, caplog):
    run = new_run()
    run.evaluate((np.ones(1), np.ones(2))), run.ask("eval", "ctx.index or None")
    assert not caplog.text
    run.evaluate((np.ones(1), np.ones(1))), run.ask("eval", "None")
    assert "differs from the app's own: tensor 1 has shape [1], expected [2]" in caplog.text
    assert "every client has sat out query eval" in caplog.text


def test_cross_evaluate(new_run):
    table = new_run(fraction=0.1, evaluate_fraction=0.1).cross_evaluate()
    gaps = {model: [own["gap"] for own in row.values()] for model, row in table.items()}
    assert gaps == {"global": [0, 1, 2], "0": [1, 0, 1], "1": [2, 1, 0], "2": [3, 2, 1]}


def test_an_init_that_uses_its_server_is_called_once(new_run):
    settings = {"config": {"asks": True}, "out": "out", "strategy": "fedadam"}
    assert new_run(**settings).config == {"asks": True, "rows": 6}
    assert not Path("out/model.safetensors").exists()
    command("backup", "out", "backup")
    for last, out in [(1, "out"), (3, "out"), (3, "backup")]:
        run = new_run(**settings | {"out": out})
        assert isinstance(run.model, tuple) and run.ask("eval", "ctx.config['rows']").sum() == 18
        list(run.rounds(last))
    assert Path("inits").read_text() == "." and len(history("out")) == 3
    *_, calm = new_run(**settings | {"out": "calm"}).rounds(3)
    assert repr(run.model) == repr(calm.model)


@pytest.mark.parametrize(
    ("code", "message"),
    [("ctx.server.ask('x')", "no query called x"), ("ctx.server.stop()", "not for init")],
)
def test_an_init_that_fails_leaves_nothing(new_run, code, message):
    with pytest.raises(redpoll.BadValue, match=message):
        new_run(config={"asks": True, "in_init": code}, out="out")
    assert new_run(config={"asks": True}, out="out").config["rows"] == 6


def test_ctx_server_is_only_in_init_and_does_not_keep_a_context_from_being_pickled(new_run):
    code = "import pickle; Path('ctx').write_bytes(pickle.dumps(ctx))"
    run = new_run(config={"asks": True, "in_init": code})
    assert pickle.loads(Path("ctx").read_bytes()).server is None
    assert run.ask("eval", "ctx.server is None").sum() == 3


def as_json(*arguments):
    return json.loads(subprocess.check_output([*REDPOLL, *arguments, "--json"], timeout=60))


@pytest.mark.slow
def test_the_commands():
    write("app.py", APP)
    ask = ["ask", "app.py", "--clients=3", "--workers=0"]
    lines = [line.split() for line in command(*ask, "describe").splitlines()]
    assert ["rows", "6"] in lines and ["age.median", "23"] in lines
    total = as_json(*ask, "describe")["sum"]
    assert total["table"] == [[3, 0], [0, 3]] and total["age"]["counts"][60] == 3
    assert as_json(*ask, "eval", "--value=ctx.client")["values"] == {x: x for x in "012"}
    assert as_json(*ask, "eval", "--value={1: 1, '1': 2}")["sum"] == {"1 (int)": 3, "1": 6}
    assert "give --clients" in command("ask", "app.py", "describe", status=1)
    assert "no query called x; it has describe, eval" in command(*ask, "x", status=1)
    assert not Path("inits").exists() and not Path("runs").exists()

    flags = ["--config=asks=true", "--strategy=fedadam", "--seed=3", "--rounds=2"]
    command("run", "app.py", "--clients=3", "--workers=0", *flags)
    code = "--value=ctx.state['calls'], ctx.config['rows'], ctx.run_seed"
    assert as_json(*ask, "eval", code, "--each")["values"]["1"] == [2, 6, 3]
    assert "other --clients" in command("ask", "app.py", "describe", "--clients=2,1", "--workers=0")
    evaluate = ["evaluate", "app.py", "model.safetensors", "--workers=0"]
    found, last = as_json(*evaluate), history("runs/app")[-1]
    assert found["metrics"]["gap"] == last["metrics"]["evaluate.gap"] and found["samples"] == 6
    assert found["pooled"]["n"]["counts"] == {"0": 1, "1": 1, "2": 1}
    assert as_json(*evaluate, "--cross")["global"] == found["client_metrics"]
    assert len(command(*evaluate, "--cross").splitlines()) == 1 + 1 + 4 * 3
    redpoll.save([np.zeros(1), np.zeros(2)], "model.safetensors")
    assert "give a whole path" in command(*evaluate, status=1)
    write("app.py", APP.replace("Counts([ctx.client])", "AUC([0, 1], [1e-6, 2e-6])"))
    assert "n may be off by 0.5" in command(
        "evaluate", "app.py", "./model.safetensors", "--workers=0"
    )


def test_evaluating_begins_no_run():
    write("app.py", APP.replace("assert isinstance", "assert ctx.config['rows'] and isinstance"))
    redpoll.save([np.zeros(1), np.zeros(2)], "model.safetensors")
    flags = ["--clients=3", "--workers=0", "--out=out"]
    assert as_json("evaluate", "app.py", "model.safetensors", "--config=asks=true", *flags)[
        "samples"
    ]
    command("run", "app.py", "--rounds=1", "--seed=7", "--config=rows=1", *flags)
    assert history("out")[0]["settings"]["config"] == {"rows": 1}
