"""Own rounds and queries under every runner, through sites, and beside a released worker."""

import json
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from helpers import ROOT, command, write
from runners import Deployment
from samples import scaffold
from wire import Peer

pytestmark = pytest.mark.slow

SCAFFOLD = (ROOT / "tests/samples/scaffold.py").read_text()
# With `tour` in the config, a round uses the rest of the server.
APP = (
    SCAFFOLD.partition("def play(")[0]
    + """
scaffold_train, scaffold_init = train, init
app.duration(lambda ctx: 1)
app.evaluate(lambda model, ctx: redpoll.Score(1, {"sizes": metrics.Counts([len(model)])}))
app.query(lambda value, ctx: np.zeros(value) if ctx.index else value, name="zeros")
app.init(lambda ctx: b"" if "tour" in ctx.config else np.zeros(5, np.float32))


@app.train
def train(model, ctx):
    if "tour" not in ctx.config:
        return scaffold_train(model, ctx)
    ctx.state["calls"] = ctx.state.get("calls", 0) + 1
    return f"{len(model)} {len(ctx.extra)} {ctx.state['calls']} {ctx.seed}".encode(), 1


@app.round
def tour(model, server):
    if "tour" not in server.config:
        return scaffold(model, server)
    models = redpoll.Each({"0": np.ones(300_000), "1": [], "2": model})
    extras = redpoll.Each({"0": "ab", "1": np.ones(100_000), "2": ()})
    calls = [server.train(models, extra=extras, check=False) for _ in range(3)]
    return b"".join(update.model for replies in calls for update in replies.values())
"""
)


@pytest.fixture(scope="module", params=["local", "dask", "store", "fleet"])
def deployment(request, tmp_path_factory):
    with Deployment(request.param, tmp_path_factory.mktemp(request.param), APP) as deployment:
        yield deployment


def test_scaffold_has_one_hash(deployment):
    for last in (2, 5):
        config = {"count": 4.0, "total": 10.0}
        *_, r = deployment.new_run(4, fraction=0.75, config=config).rounds(last)
    calm = scaffold.play("calm", 5)
    assert Path("out/model.safetensors").read_bytes() == Path("calm/model.safetensors").read_bytes()
    assert r.metrics["train.x"] == calm.history[-1]["train.x"]
    assert r.clock == (10 if deployment.is_simulated else None)


def test_each_any_shapes_and_queries(deployment):
    settings = {"config": {"tour": True}, "quorum": 0.25, "max_reply": 2**20}
    run = deployment.new_run(4, **settings)
    inline = redpoll.Run(deployment.app, 4, runner=redpoll.LocalRunner(0), **settings)
    for found, expected in zip(run.rounds(2), inline.rounds(2), strict=True):
        assert found.model == expected.model and found.pooled == expected.pooled
        assert found.model.startswith(b"300000 2 ") and not found.failures
        assert run.ask("zeros", 100_000, ["1", "2"]).sum().shape == (100_000,)
    replies = run.ask("zeros", 10**6)
    assert replies == {"0": 10**6} and "max_reply allows 1048576" in replies.failures["3"]
    assert run.evaluate().pooled["sizes"].counts == {len(run.model): 4}


def test_init_invites_workers_and_a_site_sees_what_was_asked():
    with Fleet(app=SCAFFOLD) as fleet:
        run = fleet.run("--clients=2", "--rounds=2")
        flags = ["--train-only", "--once"]
        workers = [fleet.worker(name, *flags, f"--audit={name}.jsonl") for name in "01"]
        for process in [run, *workers]:
            process.ends(0)
    command("run", "app.py", "--clients=2", "--rounds=2", "--out=calm")
    assert Path("out/model.safetensors").read_bytes() == Path("calm/model.safetensors").read_bytes()
    sent = [json.loads(line) for line in Path("0.jsonl").read_text().splitlines()]
    calls = [
        (line["message"], line["round"], line.get("query")) for line in sent if "round" in line
    ]
    assert calls[:4] == [
        ("query", 0, "size"),
        ("train", 1, None),
        ("train", 1, None),
        ("train", 2, None),
    ]


SITES = """
    import numpy as np, redpoll
    from redpoll import metrics

    app = redpoll.App()
    app.init(lambda ctx: np.zeros(2))
    app.query(lambda value, ctx: metrics.Counts([ctx.client + value]), name="names")
    app.query(lambda value, ctx: ctx.client, name="text")
    app.evaluate(lambda x, ctx: redpoll.Score(1, {"m": metrics.Moments([ord(ctx.client)])}))

    @app.train
    def train(model, ctx):
        steps, own, x = ord(ctx.client) - 95, ctx.state.get("c", 0), model.copy()
        shared = 0 if ctx.extra is None else ctx.extra
        for _ in range(steps):
            x -= 0.1 * (x - [steps, -1] - (0 if ctx.extra is None else own) + shared)
        change = (model - x) / (steps * 0.1) - shared
        ctx.state["c"] = own + change
        return redpoll.Update(x, steps, {"steps": steps}, extra=change)
"""


def test_through_sites():
    with Fleet(app=SITES) as fleet:
        fleet.start_manager()
        fleet.worker("e")
        app, runner = redpoll._loading.app("app.py"), redpoll.FleetRunner(fleet.admin)
        for strategy in ("scaffold", "fednova"):
            sites = []
            for name, clients in [("north", "a,b,c"), ("south", "d")]:
                flags = [f"--name={name}", f"--clients={clients}", f"--out={name}", "--workers=0"]
                sites.append(fleet.start("run", "app.py", "--join", fleet.join, *flags))
            run = redpoll.Run(app, ["north", "south", "e"], strategy=strategy, runner=runner)
            flat = redpoll.Run(app, list("abcde"), strategy=strategy, runner=redpoll.LocalRunner(0))
            names = run.ask("names", "!")
            assert names.sum() == flat.ask("names", "!").sum() and float(names["north"]) == 3
            with pytest.raises(redpoll.RoundFailed, match="SiteCannotCombine"):
                run.ask("text")
            for tiers, expected in zip(run.rounds(3), flat.rounds(3), strict=True):
                np.testing.assert_allclose(tiers.model, expected.model, rtol=1e-12)
                assert tiers.pooled == expected.pooled
            for site in sites:
                site.ends(0)


def test_fednova_in_a_hook_alone_warns_that_sites_do_not_apply_it():
    hook = "    app.round(lambda model, server: server.train(model).aggregate('fednova'))"
    with Fleet(app=SITES + hook) as fleet:
        run = fleet.run("--clients=north", "--rounds=1")
        flags = ["--name=north", "--clients=a,b", "--out=north", "--workers=0"]
        fleet.start("run", "app.py", "--join", fleet.join, *flags)
        assert "only if it is the run's strategy" in run.ends(0)


def test_a_worker_whose_app_lacks_the_query_says_so():
    with Fleet(app=SITES) as fleet:
        write("older.py", SITES.replace('"names"', '"other"'))
        ask = fleet.start("ask", "app.py", "names", "--value=x", "--clients=a", "--store=store")
        fleet.start("worker", "older.py", "--name=a", "--store=store")
        assert "its app has no query called names" in ask.ends(1)


def test_a_released_worker_is_told_apart_before_it_is_called():
    with Fleet(app=SITES) as fleet:
        run = fleet.run("--clients=old", "--rounds=1", "--strategy=scaffold")
        # As a worker of the first release does, it announces no capabilities.
        with Peer(fleet, fleet.join) as peer:
            assert list(peer.serve(peer.join("old"), [])) == []
        assert "client old: the run needs custom-calls, which its Redpoll lacks" in run.ends(1)
