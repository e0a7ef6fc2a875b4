"""Asynchronous rounds: FedBuff's formula and order, the same bits, and real workers."""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet, Relay, port_of
from helpers import bits, command, history, wait_until, write
from redpoll import Asynchronous
from runners import Deployment


def simulation(app, clients, asynchronous, **settings):
    runner = redpoll.LocalRunner(0)
    return redpoll.Run(app, clients, asynchronous=asynchronous, runner=runner, **settings)


def trained(w, index, calls):
    return 0.5 * w + np.array([index, calls, 1.0])


def new_app(seconds=None):
    app = redpoll.App()
    app.init(lambda ctx: np.zeros(3))

    @app.train
    def train(model, ctx):
        calls = ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        return trained(model, ctx.index, calls), ctx.index + 1, {"seed": ctx.seed}

    if seconds:
        app.duration(lambda ctx: seconds[ctx.index])
    return app


def fedbuff(seconds, every, power, max_staleness):
    """Each step's model, clients, staleness and clock, where all clients train at once."""
    x, step, now, under_way, taken, calls = np.zeros(3), 0, 0, {}, [], [0] * len(seconds)
    while True:
        if all(end > now for end, *_ in under_way.values()):
            for index in set(range(len(seconds))) - under_way.keys():
                under_way[index] = (now + seconds[index], str(index), x, step)
        index = min(under_way, key=lambda index: under_way[index][:2])
        now, name, start, began = under_way.pop(index)
        if step - began <= max_staleness:
            calls[index] += 1
            change = trained(start, index, calls[index]) - start
            taken.append((name, index + 1, step - began, change))
        if len(taken) == every:
            names, samples, staleness, _ = map(list, zip(*taken, strict=True))
            x = x + sum(n * (1 + t) ** -power * change for _, n, t, change in taken) / sum(samples)
            yield x, names, staleness, now
            step, taken = step + 1, []


@pytest.mark.parametrize(
    ("seconds", "every", "power", "max_staleness"),
    [
        ([1, 1.7, 3.1, 10], 2, 0.5, 20),
        ([1, 1.7, 3.1, 10], 1, 1, 4),
        ([1, 10], 5, 0, 20),
        # Many end together, and "10" comes before "2".
        ([1, 2] * 6, 5, 0.5, 2),
        ([0, 0, 0], 2, 0.5, 0),
    ],
)
def test_steps_follow_the_formula(seconds, every, power, max_staleness):
    setting = Asynchronous(every, len(seconds), power, max_staleness)
    rounds = list(simulation(new_app(seconds), len(seconds), setting).rounds(40))
    for r, (x, *rest) in zip(rounds, fedbuff(seconds, every, power, max_staleness), strict=False):
        assert r.model == pytest.approx(x, rel=1e-12)
        assert [r.clients, r.staleness, r.clock] == rest
    causes = [cause for r in rounds for cause in r.failures.values()]
    assert all(f"and max_staleness is {max_staleness}" in cause for cause in causes)
    assert bool(causes) == (max_staleness < 20)


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", "diloco"])
def test_clients_that_end_together_make_a_synchronous_round(strategy):
    app = new_app([1] * 4)
    together = simulation(app, 4, Asynchronous(4, 4), strategy=strategy).rounds(5)
    for r, plain in zip(
        together, simulation(app, 4, None, strategy=strategy).rounds(5), strict=True
    ):
        assert r.model == pytest.approx(plain.model, rel=1e-12) and r.staleness == [0] * 4
        assert (r.clock, r.samples, r.bytes_up) == (plain.clock, plain.samples, plain.bytes_up)
        assert r.distances == pytest.approx(plain.distances) and plain.staleness == []


def test_so_many_train_at_once_and_each_call_has_a_seed_of_its_own():
    app, seeds = redpoll.App(), []
    app.train(lambda model, ctx: seeds.append(ctx.seed) or (model, 1))
    app.duration(lambda ctx: 1)
    rounds = list(simulation(app, 30, Asynchronous(20, 5), model=np.zeros(1)).rounds(20))
    assert [r.clock for r in rounds] == list(range(4, 81, 4))
    assert len({x for r in rounds for x in r.clients}) == 30 and len(set(seeds)) == len(seeds)


def test_without_a_hook_durations_come_from_the_seed():
    def order(seed):
        run = simulation(new_app(), 20, "every=3,concurrency=8", seed=seed)
        return [(r.clients, r.clock) for r in run.rounds(10)]

    assert order(1) == order(1) != order(2) and 2 < order(1)[-1][1] < 8


def test_buffers_get_the_plain_mean_and_infinities_stay():
    def model(x):
        return {"running_var": np.array([x]), "count": np.array(3), "w": np.array([x, -np.inf])}

    app = redpoll.App()
    app.train(lambda _, ctx: (model(0.1), 1))
    app.duration(lambda ctx: 1 + ctx.index / 10)
    *_, r = simulation(app, 3, Asynchronous(1, 3), model=model(1.0)).rounds(3)
    assert r.model["running_var"] == 0.1 and r.model["count"] == 3
    assert r.model["w"].tolist() == pytest.approx([1 - 0.9 * (1 + 2**-0.5 + 3**-0.5), -np.inf])


def test_a_client_that_fails_is_replaced():
    app = redpoll.App()
    app.duration(lambda ctx: [1, 1, None, 9, 1, 1][ctx.index])

    @app.train
    def train(model, ctx):
        if ctx.index == 1:
            raise KeyError("no such patient")
        return {4: None, 5: (model + 1e30, 1)}.get(ctx.index, (model + 1, 1))

    settings = {"model": np.zeros(1, "f"), "deadline": 2, "strategy": "fedadam"}
    rounds = list(simulation(app, 6, Asynchronous(3, 6), **settings).rounds(3))
    assert [r.clients for r in rounds] == [["0"] * 3] * 3
    failures = rounds[0].failures
    assert sorted(failures) == ["1", "2", "3", "5"] and "no such patient" in failures["1"]
    assert "dropped out" in failures["2"] and "deadline" in failures["3"]
    assert "it lies far from the rest" in failures["5"]


@pytest.mark.parametrize("scheme", ["int4", "topk"])
def test_a_refused_update_takes_its_feedback_and_what_has_built_on_it_along(scheme):
    app = redpoll.App()
    app.duration(lambda ctx: 1 + ctx.index)

    @app.train
    def train(model, ctx):
        calls = ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        size = 1e30 if (ctx.index, ctx.round, calls) == (0, 1, 1) and not spoilt else 1
        spoilt.extend([True] * (size > 1))
        return model + size * np.random.randn(2000).astype("f"), 1, {"calls": calls}

    spoilt, settings = [], {"model": np.zeros(2000, "f"), "strategy": "fedadam", "compress": scheme}
    rounds = list(simulation(app, 4, Asynchronous(6, 4), **settings).rounds(10))
    assert "far from the rest" in rounds[0].failures["0"]
    assert not any(r.failures for r in rounds[2:]) and max(rounds[-1].distances.values()) < 1000
    assert rounds[-1].client_metrics["0"]["train.calls"] == sum(
        r.clients.count("0") for r in rounds
    )


def test_a_dropped_update_counts_towards_the_bytes_and_epsilon():
    def last(max_staleness):
        app = redpoll.App()
        app.duration(lambda ctx: [1, 2.5][ctx.index])

        @app.train
        def train(model, ctx):
            if ctx.index:
                steps = ctx.private._native.start(clip=1, noise=1, records=10, batch=10)
                steps.batch(10)
                steps.step(np.ones(1))
            return model, 1

        setting = Asynchronous(1, 2, max_staleness=max_staleness)
        return list(simulation(app, 2, setting, model=np.zeros(1)).rounds(3))[-1]

    dropped, taken = last(0), last(9)
    assert "dropped" in dropped.failures["1"] and dropped.bytes_up == 2 * taken.bytes_up
    assert dropped.epsilon == taken.epsilon > 0


@pytest.mark.parametrize("clients", [3, 100_000])
def test_a_round_fails_once_all_clients_have(clients):
    app, calls = redpoll.App(), []
    app.train(lambda model, ctx: calls.append(ctx.client) or 1 / 0)
    with pytest.raises(redpoll.RoundFailed, match=r"(?s)0 of 2 updates.*ZeroDivisionError"):
        list(simulation(app, clients, Asynchronous(2, 2), model=np.zeros(1), retries=1).rounds(1))
    assert len(calls) == pytest.approx(2 * min(clients, 1002), abs=4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *(({"strategy": x}, f"asynchronous can't go with {x}") for x in ("median", "krum")),
        *(({"strategy": x}, f"asynchronous can't go with {x}") for x in ("scaffold", "fednova")),
        ({"secure": True}, "asynchronous can't go with secure"),
        ({"privacy": redpoll.Privacy(noise=1, clip=1)}, "asynchronous can't go with privacy"),
        ({"fraction": 0.5}, "asynchronous can't go with fraction"),
        ({"asynchronous": Asynchronous(0, 1)}, "every must be from 1"),
        ({"asynchronous": Asynchronous(1, 1, power=-1)}, "power must be a finite number"),
        ({"asynchronous": "every=2"}, "needs every and concurrency"),
        ({"asynchronous": "every=2,buffer=3"}, "has no option buffer"),
    ],
)
def test_what_is_refused_before_round_1(settings, words):
    with pytest.raises(redpoll.BadValue, match=words):
        simulation(new_app(), 8, **{"asynchronous": Asynchronous(2, 4)} | settings)


def test_a_round_hook_is_refused():
    app = new_app()
    app.round(lambda model, server: model)
    with pytest.raises(redpoll.BadValue, match="asynchronous can't go with the app's round hook"):
        simulation(app, 8, Asynchronous(2, 4))


APP = """
    import time
    from pathlib import Path
    import numpy as np, redpoll

    app = redpoll.App()
    app.init(lambda ctx: {"w": np.zeros(ctx.config.get("size", 2000), "f")})
    app.duration(lambda ctx: None if ctx.seed % 10 == 0 else 1 + ctx.index % 10)
    app.query(lambda value, ctx: ctx.state.get("calls", 0), name="calls")

    @app.train
    def train(model, ctx):
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        while Path(ctx.config.get("folder", "."), f"{ctx.client}.hold").exists():
            Path(f"{ctx.client}.waits").touch()
            time.sleep(0.01)
        time.sleep(ctx.config.get("sleep", 0))
        if ctx.config.get("fails") and ctx.seed % 13 == 0:
            raise KeyError("no such patient")
        noise = np.random.randn(len(model["w"]))
        model["w"] += noise * ctx.config.get("lr", 1) + ctx.state["calls"]
        return model, 1 + ctx.seed % 5, {"round": ctx.round}

    @app.evaluate
    def evaluate(model, ctx):
        return redpoll.Score(1, {"calls": ctx.state.get("calls", 0)})
"""
SITS_OUT = '        if ctx.client == "b" or time.sleep(0.05):\n            return None\n'
FLAGS = ["--clients=20", "--asynchronous=every=3,concurrency=12,max_staleness=6"]
FLAGS += ["--strategy=fedadam", "--compress=int4", "--compress-down=topk", "--evaluate-every=7"]
FLAGS += ["--config=fails=true", "--config=size=300000"]


def facts(out):
    keys = ["model_sha256", "clients", "staleness", "clock", "metrics", "bytes_up"]
    lines = [[line[key] for key in keys] + sorted(line["failures"]) for line in history(out)]
    return hashlib.sha256(Path(out, "model.safetensors").read_bytes()).hexdigest(), lines


def test_one_hash_with_0_1_and_3_workers_and_after_kills():
    with Fleet(app=APP) as fleet:
        for workers in (0, 1, 3):
            command("run", "app.py", *FLAGS, "--rounds=30", f"--workers={workers}", f"-o={workers}")
        run = fleet.start("run", "app.py", *FLAGS, "--rounds=30", "--workers=2", "-o=killed")
        for number in (1, 9, 20):
            run.says(f"round {number}/|after round [2-9]\\d")
            run.kill().start()
        run.ends(0)
    assert facts("0") == facts("1") == facts("3") == facts("killed")
    assert len({tuple(x["bytes_down"] for x in history(out)) for out in "013"}) == 1
    assert any("stale" in cause for x in history("0") for cause in x["failures"].values())
    # Only the last model is kept, and those that the 12 calls have started from.
    assert 2 < len(list(Path("0/resume").glob("model-*"))) <= 13


def test_a_call_keeps_its_config_through_a_resume_a_backup_and_a_fork():
    with Deployment("inline", ".", APP) as deployment:

        def play(out, last, **more):
            setting = Asynchronous(2, 6)
            run = deployment.new_run(8, out, asynchronous=setting, keep_every=4, **more)
            for r in run.rounds(last):
                run.config["lr"] = r.number
            return bits(run.model)

        expected = play("whole", 12)
        play("out", 4), command("backup", "out", "copy")
        assert play("out", 12) == play("copy", 12) == expected
        assert play("fork", 12, fork="whole:4", config={"lr": 4}) == expected
        min(Path("out/resume").glob("model-?")).write_bytes(b"other")
        with pytest.raises(redpoll.CannotResume, match=r"the model of round \d is damaged"):
            play("out", 13)
        # A synchronous round drops the calls, and their files.
        list(deployment.new_run(8, "copy", quorum=0.5).rounds(13))
        assert [x.name for x in Path("copy/resume").glob("[cm]*-1*")] == ["model-13"]


@pytest.mark.slow
def test_dask_has_those_bits_too():
    with Deployment("dask", ".", APP) as deployment:
        setting = {"asynchronous": Asynchronous(2, 6), "compress": "int4", "evaluate_every": 3}
        local = redpoll.Run(deployment.app, 8, runner=redpoll.LocalRunner(0), **setting)
        runs = [local, deployment.new_run(8, **setting)]
        assert len({str([bits(r.model) for r in run.rounds(8)]) for run in runs}) == 1


@pytest.fixture(scope="module", params=["store", "fleet"])
def deployment(request, tmp_path_factory):
    with Deployment(request.param, tmp_path_factory.mktemp(request.param), APP) as deployment:
        yield deployment


def real_run(deployment, setting, **settings):
    config = {"folder": str(Path.cwd()), "sleep": 0.02}
    return deployment.new_run(3, asynchronous=setting, config=config, **settings)


@pytest.mark.slow
def test_nobody_waits_for_a_slow_worker(deployment):
    Path("2.hold").touch()
    run, counts = (
        real_run(deployment, Asynchronous(2, 3, max_staleness=1000)),
        dict.fromkeys("012", 0),
    )
    for r in run.rounds(1000):
        assert len(r.clients) == len(r.staleness) == 2 and r.clock is None and not r.failures
        for client in r.clients:
            counts[client] += 1
        if "2" in r.clients:
            assert r.staleness[r.clients.index("2")] == r.number - 1 >= 5
            break
        if r.number <= 5:
            # A worker that is training is not asked to evaluate.
            assert "evaluate.calls" in r.metrics and "2" not in r.client_metrics
        if r.number == 5:
            Path("2.hold").unlink()
    assert [x["clients"] for x in history("out")][-1] == r.clients
    assert dict(run.ask("calls")) == counts


@pytest.mark.slow
def test_a_stale_update_is_dropped_and_its_state_is_rolled_back(deployment):
    Path("2.hold").touch()
    run, counts = real_run(deployment, Asynchronous(1, 3, max_staleness=3)), dict.fromkeys("012", 0)
    for r in run.rounds(1000):
        counts[r.clients[0]] += 1
        if r.number == 5:
            Path("2.hold").unlink()
        if r.number > 5:
            # A query waits for the calls that are under way, and does not see their state.
            assert dict(run.ask("calls")) == counts
        if "2" in r.failures:
            assert "and max_staleness is 3" in r.failures["2"]
            break
    # The client is called again at once, and that update may be the one that ends the step.
    assert "2" in r.failures and counts["2"] == r.clients.count("2") and r.staleness[0] <= 3


@pytest.mark.slow
def test_a_deadline_cuts_off_one_call_and_the_others_go_on(deployment):
    Path("2.hold").touch()
    run = real_run(deployment, Asynchronous(1, 3, max_staleness=10**6), deadline=4)
    rounds = run.rounds(10**6)
    failed = next(r for r in rounds if r.failures)
    assert list(failed.failures) == ["2"] and "deadline" in failed.failures["2"]
    assert failed.number > 3
    Path("2.hold").unlink()
    assert not any(r.failures for r in itertools.takewhile(lambda r: r.clients != ["2"], rounds))
    rounds.close()


@pytest.mark.slow
def test_real_workers_go_on_after_kills_and_one_that_has_left_loses_its_place():
    flags = ["--clients=3+", "--asynchronous=every=2,concurrency=2", "--config=sleep=0.05"]
    with Fleet(app=APP) as fleet:
        run = fleet.run(*flags, "--rounds=100000", "--compress=int4", "--evaluate-every=0")
        workers = {name: fleet.worker(name) for name in "abc"}
        run.says("round 20/"), run.kill()
        run.arguments = [word.replace("3+", "2+") for word in run.arguments]
        run.start().says(r"round \d+/")
        # Sooner or later it is called, and then never answers.
        Path("a.hold").touch()
        wait_until(Path("a.waits").exists), workers["a"].kill()
        run.says("client a: its worker is not there"), run.kill()
    lines = history("out")
    assert [x["round"] for x in lines] == list(range(1, len(lines) + 1))
    assert {x for line in lines for x in line["clients"]} == set("abc")


@pytest.mark.slow
def test_keep_best_has_every_workers_score(deployment):
    run = real_run(deployment, Asynchronous(1, 3), keep_best="evaluate.calls:max")
    for r in run.rounds(6):
        assert [x for x, own in r.client_metrics.items() if "evaluate.calls" in own] == list("012")


@pytest.mark.slow
def test_it_starts_with_its_quorum_says_who_is_missing_and_checks_against_audits():
    flags = ["--clients=a,b,c,d", "--quorum=0.75", "--asynchronous=every=2,concurrency=4"]
    with Fleet(app=APP) as fleet:
        run = fleet.run(*flags, "--rounds=100000", "--config=sleep=0.05")
        for name in "ab":
            fleet.worker(name, f"--audit={name}.jsonl", f"--set=sleep={0.02 + 0.1 * (name == 'b')}")
        run.says("waiting for c, d to join")
        assert not Path("out/rounds.jsonl").exists()
        # An evaluation waits neither for the one that trains, nor for the one that is not there.
        Path("c.hold").touch(), fleet.worker("c")
        run.says("round 20/"), run.says("goes on without d"), run.kill()
    assert any(any(line["staleness"]) for line in history("out"))
    report = json.loads(command("report", "out", "--json", "--audit=a.jsonl", "--audit=b.jsonl"))
    for name, audit in zip("ab", report["audits"], strict=True):
        own = [line["round"] for line in history("out") if name in line["clients"]]
        assert set(own) <= set(audit["matched_rounds"])
        assert report["run"]["sites"][name]["rounds"] == len(own)


@pytest.mark.slow
def test_a_worker_that_connects_again_is_waited_for_and_one_that_has_left_is_not():
    app = APP.replace('        time.sleep(ctx.config.get("sleep", 0))\n', SITS_OUT)
    with Deployment("fleet", ".", app) as deployment:
        settings = {"asynchronous": Asynchronous(1, 3), "evaluate_every": 0, "quorum": 0.5}
        run = redpoll.Run(
            deployment.app, list("abc"), runner=deployment.runner, out="out", **settings
        )
        deployment.join, port = Path("out/join.url").absolute(), port_of("out/join.url")
        line = deployment.enter_context(Relay(port))
        Path("c.hold").touch()
        deployment.worker("a", f"--via={line.address}"), deployment.worker("b")
        third = deployment.worker("c")
        for r in run.rounds(1000):
            if r.number == 30:
                wait_until(Path("c.waits").exists), third.kill()
                assert list(run.ask("calls")) == ["a", "b"]
                line.cut_every(0.7)
            if r.number == 60:
                break


def test_a_site_cannot_be_asynchronous():
    write("app.py", APP)
    refusal = command("run", "app.py", *FLAGS[:2], "--join=nowhere", "-o=out", status=1)
    assert "a site can't use asynchronous" in refusal
