"""Each cell of the tables in docs/combining.md.

Where features work, two rounds must give the models of `Reference`, which plays the same rounds in
NumPy. A feature that changes the model was in effect if the reference without it does not fit.
Each other feature has a check of its own in `check_evidence`.
"""

import collections
import inspect
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from helpers import ROOT, command
from runners import Deployment

PAGE = (ROOT / "docs/combining.md").read_text()

CLIENTS, NOISE, CLIP = 6, 0.001, 1.2
TOPK = f"topk:keep={4 / 1024}"
# Each row of the tables, with the cases that stand for it.
ROWS = {
    "Your own round": ["round"],
    "Server optimiser": ["fedadam"],
    "Robust strategy": ["median"],
    "`scaffold`, `fednova`": ["scaffold", "fednova"],
    "Your own strategy": ["slowing"],
    "`fraction`": ["fraction"],
    "`secure`": ["secure"],
    "`privacy`": ["privacy"],
    "Local privacy": ["local"],
    "`int8`, `int4`": ["int8", "int4"],
    "`topk`": ["topk"],
    "`compress_down`": ["compress_down"],
    "`asynchronous`": ["asynchronous"],
    "Simulated clock": ["duration"],
    "Evaluation": ["evaluate"],
    "Queries": ["query"],
    "Pooled metrics": ["pooled"],
    "Nested models": ["nested"],
    "Forks": ["fork"],
}
SETTINGS = {
    "fedadam": {"strategy": "fedadam:lr=10,tau=1"},
    **{name: {"strategy": name} for name in ["median", "scaffold", "fednova", "slowing"]},
    "fraction": {"fraction": 2 / 3},
    "secure": {"secure": redpoll.Secure(min=3)},
    "privacy": {"privacy": redpoll.Privacy(noise=NOISE, clip=CLIP)},
    "local": {"privacy": redpoll.Privacy(noise=NOISE, clip=CLIP, local=True)},
    "int8": {"compress": "int8"},
    "int4": {"compress": "int4"},
    "topk": {"compress": TOPK},
    "compress_down": {"compress_down": TOPK},
    "asynchronous": {"asynchronous": f"every=3,concurrency={CLIENTS}"},
    "duration": {"deadline": 500, "quorum": 0.5},
    # The model only gets further from zero, so round 1 stays the best.
    "evaluate": {"keep_best": "evaluate.norm:min", "patience": 1},
    "fork": {"keep_every": 1},
}
# How a message names a feature, if not by its name here.
NAMED = {"round": "round hook", "local": "privacy"}
NAMED |= dict.fromkeys(["int8", "int4", "topk"], "compress")
PRIVATE = {"privacy", "local"}
CHANGE_THE_MODEL = {"round", "fedadam", "median", "fednova", "slowing", "compress_down"}
CHANGE_THE_MODEL |= {"int8", "int4", "topk", *PRIVATE}
# Only the wide tensor is large enough to be compressed. Only noise moves the still one.
WIDE, STILL = slice(3, 1027), slice(1027, None)


def packed(x, is_nested):
    small, wide, still = np.split(x, [3, 1027])
    if is_nested:
        return {"layers": [{"small": small}, (wide, None)], "still": still, "activation": "relu"}
    return {"small": small, "wide": wide, "still": still}


def flat(model):
    if "layers" in model:
        first, (wide, _) = model["layers"]
        return np.concatenate([first["small"], wide, model["still"]])
    return np.concatenate([model["small"], model["wide"], model["still"]])


def target(client):
    """A client's best model. `int8` rounds most of its wide tensor to zero."""
    rng = np.random.default_rng(client)
    large = rng.permutation([1, 0.6, 0.3]) * rng.uniform(0.9, 1.1, 3)
    block = np.concatenate([large, np.full(253, large.max() / 280)])
    return np.concatenate([rng.uniform(0.5, 1.5, 3), np.tile(block, 4), np.zeros(1000)])


def change(x, client):
    return 0.4 * (target(client) - x) * (target(client) != 0)


def train(model, ctx):
    client, x, features = int(ctx.client), flat(model), ctx.config["features"]
    control = None if ctx.extra is None else flat(ctx.extra)[:3].tolist()
    with open(ctx.config["calls"], "a") as file:
        file.write(json.dumps([client, ctx.round, control]) + "\n")
    metrics, is_nested = {"steps": 1 + client}, "layers" in model
    if "pooled" in features:
        metrics["ages"] = redpoll.metrics.Moments([client, 10 * client])
    extra = packed(target(client), is_nested) if "scaffold" in features else None
    return redpoll.Update(packed(x + change(x, client), is_nested), 10 + client, metrics, extra)


def evaluate(model, ctx):
    return redpoll.Score(1, {"norm": np.linalg.norm(flat(model))})


def query(value, ctx):
    return value + int(ctx.client)


def duration(ctx):
    return [2, 3, 5, 1000, 7, 11][int(ctx.client)]


def slowing(model, updates, state, round):
    state["steps"] = state.get("steps", 0) + 1
    mean = np.average([flat(u.model) for u in updates], 0, [u.samples for u in updates])
    x = flat(model)
    return packed(x + (mean - x) / (1 + state["steps"]), "layers" in model)


redpoll.strategies.register("slowing", slowing)

# What real workers and sites load.
APP = "\n".join(
    [
        "import json, numpy as np, redpoll",
        *map(inspect.getsource, [packed, flat, target, change, train, evaluate, query, slowing]),
        "redpoll.strategies.register('slowing', slowing)",
        "app = redpoll.App()",
        "app.train(train), app.evaluate(evaluate), app.query(query)",
    ]
)


def app_with(features):
    app = redpoll.App()
    app.train(train)
    for name, hook in [("evaluate", evaluate), ("query", query), ("duration", duration)]:
        if name in features:
            getattr(app, name)(hook)

    def shorter_step(model, server):
        if "query" in features:
            assert server.ask("query", 1).sum() == 21
        x, new = flat(model), flat(server.train(model).aggregate())
        return packed(x + 0.8 * (new - x), "layers" in model)

    if "round" in features:
        app.round(shorter_step)
    return app


def inline(app, **settings):
    return redpoll.Run(app, CLIENTS, runner=redpoll.LocalRunner(0), **settings)


def new_run(features, start=inline, out="out", **more):
    """`features` are those of the run. `start` gives it its clients and its runner."""
    settings = {key: x for name in features for key, x in SETTINGS.get(name, {}).items()}
    if features & PRIVATE:
        # With this key, the lots of `fraction` leave clients out.
        Path(f"{out}.key").write_bytes(bytes(range(32)))
        settings["privacy_key"] = f"{out}.key"
    config = {"features": sorted(features), "calls": str(Path(f"{out}.calls").absolute())}
    model = packed(np.zeros(2027), "nested" in features)
    return start(app_with(features), model=model, config=config, out=out, **settings | more)


def calls(out="out"):
    """The client, the round and the control of each call of `train`."""
    path = Path(f"{out}.calls")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def called_in(number):
    return sorted(client for client, round, _ in calls() if round == number)


def coded(values, scheme):
    if scheme == "topk":
        kept = np.zeros_like(values)
        largest = np.argsort(-abs(values), kind="stable")[:4]
        kept[largest] = values[largest]
        values = kept
    size, top = {"int8": (256, 127), "int4": (64, 7), "topk": (1024, 127)}[scheme]
    blocks = values.reshape(-1, size)
    scale = np.maximum(abs(blocks).max(1, keepdims=True), 1e-30) / top
    return (np.round(blocks / scale) * scale).ravel()


class Reference:
    """What the docs say that a round does. The still tensor gets the noise's deviation."""

    def __init__(self, features):
        self.features, self.m, self.v = features, 0, 0
        self.feedback = collections.defaultdict(float)

    def compress(self, delta, scheme, sender):
        wanted = delta[WIDE] + self.feedback[sender]
        delta[WIDE] = coded(wanted, scheme)
        if scheme != "int8":
            self.feedback[sender] = wanted - delta[WIDE]

    def mean(self, deltas, clients, ages):
        samples = 10 + clients
        if self.features & PRIVATE:
            total = np.minimum(1, CLIP / np.linalg.norm(deltas, axis=1)) @ deltas
            # Under `secure`, min - colluders = 2 clients together add the whole noise.
            share = 1 if "local" in self.features else 1 / 2 if "secure" in self.features else 0
            total[STILL] = NOISE * CLIP * np.sqrt(share * len(clients) or 1)
            return total / (4 if "fraction" in self.features else CLIENTS)
        if "median" in self.features:
            return np.median(deltas, axis=0)
        shares = samples / samples.sum()
        if "fednova" in self.features:
            return (shares @ (1 + clients)) * (shares / (1 + clients)) @ deltas
        return (shares / np.sqrt(1 + ages)) @ deltas

    def step(self, models, clients, ages):
        """The model after `models`, from updates that are so many rounds old."""
        number = len(models)
        pairs = zip(clients, ages, strict=True)
        deltas = np.array([change(models[-1 - age], client) for client, age in pairs])
        for scheme in self.features & {"int8", "int4", "topk"}:
            for delta, client in zip(deltas, clients, strict=True):
                self.compress(delta, scheme, client)
        step = self.mean(deltas, np.array(clients), np.array(ages))
        if "fedadam" in self.features:
            self.m, self.v = 0.9 * self.m + 0.1 * step, 0.99 * self.v + 0.01 * step**2
            correction = np.sqrt(1 - 0.99 ** (number + 1)) / (1 - 0.9 ** (number + 1))
            step = 10 * correction * self.m / (np.sqrt(self.v) + 1)
        if "slowing" in self.features:
            step = step / (1 + number)
        if "round" in self.features:
            step = 0.8 * step
        if "compress_down" in self.features:
            self.compress(step, "topk", "coordinator")
        return models[-1] + step


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def check_models(features, rounds):
    models = [np.zeros(2027), *(flat(r.model) for r in rounds)]

    def expected(features):
        reference = Reference(features)
        for r in rounds:
            clients = [int(x) for x in r.clients] if r.staleness else called_in(r.number)
            yield reference.step(models[: r.number], clients, r.staleness or [0] * len(clients))

    def error(features):
        return rms((np.array(list(expected(features))) - models[1:])[:, : STILL.start])

    noise = next(expected(features))[STILL][0]
    assert rms(models[1][STILL]) == pytest.approx(noise, rel=0.12)
    assert error(features) < 2 * noise + 1e-7
    for feature in features & CHANGE_THE_MODEL:
        assert error(features - {feature}) > 1.5 * error(features) + 1e-6, f"{feature} did nothing"
    goal = np.mean([target(client) for client in range(CLIENTS)], axis=0)
    before, between, after = (rms(x - goal) for x in models)
    assert before > between > after


def check_evidence(features, rounds, is_simulated):
    """Of the features that `check_models` can't see."""
    (first, second), is_private = rounds, bool(features & PRIVATE)
    counts = [len(called_in(r.number)) for r in rounds]
    if "scaffold" in features:
        control = sum(target(client)[:3] for client in called_in(1)) / CLIENTS
        for _, number, found in calls():
            assert found == pytest.approx(control * (number - 1))
    if "fraction" in features:
        assert sum(counts) < 2 * CLIENTS and (is_private or max(counts) <= 4)
    if is_private:
        assert 0 < first.epsilon < second.epsilon and not second.clients
    if "secure" in features:
        assert not second.distances and not second.client_metrics
        assert json.loads(command("report", "out", "--json"))["privacy"]["secure"]
    if "asynchronous" in features:
        assert len(first.staleness) == len(second.staleness) == 3
        assert not is_simulated or max(second.staleness) > 0
    if "duration" in features and is_simulated:
        assert 3 not in called_in(1) + called_in(2), "client 3 is too slow for the deadline"
        if "asynchronous" in features:
            assert (first.clock, second.clock) == (4, 6)
        elif not is_private:
            slowest = max([2, 3, 5, 500, 7, 11][int(x)] for x in [*first.clients, *first.failures])
            assert first.clock == slowest
    if "evaluate" in features:
        for r in rounds:
            assert r.metrics["evaluate.norm"] == pytest.approx(np.linalg.norm(flat(r.model)))
        assert np.array_equal(flat(redpoll.load("out/best.safetensors")), flat(first.model))
    if "pooled" in features and not is_private:
        for r in rounds:
            clients = [int(x) for x in r.clients] if r.staleness else called_in(r.number)
            ages = np.outer(clients, [1, 10])
            assert r.pooled["train.ages"].count == ages.size
            assert r.pooled["train.ages"].std == pytest.approx(ages.std(ddof=1))
    if "nested" in features:
        assert second.model["activation"] == "relu" and second.model["layers"][1][1] is None


def play(run, features):
    """Two rounds. With `evaluate`, it is `patience` that ends the run."""
    rounds = []
    for r in run.rounds(5 if "evaluate" in features else 2):
        rounds.append(r)
        if "query" in features:
            assert run.ask("query", r.number).sum() == CLIENTS * r.number + 15
    assert [r.number for r in rounds] == [1, 2]
    return rounds


def check_fork(features, start, second, is_simulated):
    (forked,) = new_run(features, start, out="fork", fork="out:1").rounds(2)
    assert forked.number == 2 and {number for _, number, _ in calls("fork")} <= {1, 2}
    if features & PRIVATE:
        assert forked.epsilon > second.epsilon
        assert 0 < rms(flat(forked.model) - flat(second.model)) < 2 * NOISE * CLIP
    elif is_simulated or "asynchronous" not in features:
        assert np.array_equal(flat(forked.model), flat(second.model))
        assert forked.metrics == second.metrics
    if "scaffold" in features:
        assert sorted(calls("fork")) == sorted(call for call in calls() if call[1] == 2)


def check_works(features, start=inline, is_simulated=True, **more):
    rounds = play(new_run(features, start, **more), features)
    check_models(features, rounds)
    check_evidence(features, rounds, is_simulated)
    if "fork" in features:
        check_fork(features, start, rounds[1], is_simulated)


def check_refused(features):
    with pytest.raises(redpoll.BadValue) as refusal:
        run = new_run(features)
        if "query" in features:
            run.ask("query", 0)
        next(run.rounds(1))
    for feature in features:
        assert re.search(rf"\b{NAMED.get(feature, feature)}\b", str(refusal.value))
    assert not calls() and not Path("out/model.safetensors").exists()
    assert not Path("out/rounds.jsonl").exists() or not Path("out/rounds.jsonl").read_text()


def check_withheld(features, caplog):
    """A pooled metric does not get out, and one whose range is declared gets a true warning."""
    privacy = redpoll.Privacy(
        noise=NOISE, clip=CLIP, local="local" in features, metrics={"ages": (0, 100)}
    )
    for r in play(new_run(features, privacy=privacy), features):
        assert not r.pooled and r.metrics["train.ages"] == pytest.approx(50, abs=1)
    assert any(all(x in text for x in ("ages", "pool", "privacy")) for text in caplog.messages)


def table(heading):
    """The rows of the last table under `heading`, its header first."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    header, _, *rows = re.findall(r"(?:^\|.*\n)+", section, re.M)[-1].splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in [header, *rows]]


def pairs():
    _, *rows = table("Each pair")
    labels = [row[0].partition(" ")[2] for row in rows]
    for index, (_, *marks) in enumerate(rows):
        for other, mark in zip(labels[:index], marks, strict=False):
            for pair in itertools.product(ROWS[other], ROWS[labels[index]]):
                yield pytest.param(set(pair), mark, id="+".join(pair))


def column(name):
    header, *rows = table("Where each feature runs")
    marks = {feature: row[header.index(name)] for row in rows for feature in ROWS[row[0]]}
    return [pytest.param(feature, mark, id=feature) for feature, mark in marks.items()]


def test_the_tables_have_the_same_features_and_each_letter_has_its_reason():
    header, *rows = table("Each pair")
    assert header[1:] == [str(number) for number in range(1, len(ROWS))]
    assert [row[0] for row in rows] == [f"{n} {label}" for n, label in enumerate(ROWS, 1)]
    for index, (_, *marks) in enumerate(rows):
        assert [bool(mark) for mark in marks] == [n < index for n in range(len(ROWS) - 1)]
    assert [row[0][1:].partition("](")[0] for row in table("The features")[1:]] == list(ROWS)
    assert [row[0] for row in table("Where each feature runs")[1:]] == list(ROWS)
    letters = {mark for row in rows for mark in row[1:]} - {"", "✓", "="}
    assert letters == {row[0] for row in table("Why not, and what to use instead")[1:]}


@pytest.mark.parametrize(("features", "mark"), list(pairs()))
def test_a_pair(features, mark, caplog):
    one, other = (SETTINGS.get(feature, {}).keys() for feature in features)
    assert (mark == "=") == bool(one & other)
    if mark == "✓":
        check_works(features)
    elif mark.startswith("**"):
        check_refused(features)
    elif mark != "=":
        check_withheld(features, caplog)


@pytest.mark.parametrize(
    ("strategy", "tested"),
    [(name, "fedadam") for name in ["fedavgm", "fedyogi", "fedadagrad", "diloco", "fedprox"]]
    + [(name, "median") for name in ["trimmed-mean", "krum", "bulyan"]],
)
def test_a_strategy_is_refused_where_the_tested_one_of_its_row_is(strategy, tested):
    for features, mark in (cell.values for cell in pairs()):
        if tested in features and mark != "=":
            (other,) = features - {tested}
            if mark == "✓" or (strategy, other) == ("krum", "topk"):
                run = new_run({other}, out=other, strategy=strategy)
                assert flat(next(run.rounds(1)).model)[:3].min() > 0
            else:
                with pytest.raises(redpoll.BadValue, match=strategy):
                    new_run({other}, out=other, strategy=strategy)


@pytest.fixture(scope="module")
def deployment(request, tmp_path_factory):
    with Deployment(request.param, tmp_path_factory.mktemp(request.param), APP) as deployment:
        yield deployment


def cells_of_runners():
    kinds = {"Simulation": "local", "Dask": "dask", "Store": "store", "Fleet": "fleet"}
    for name, kind in kinds.items():
        for cell in column(name):
            yield pytest.param(kind, *cell.values, id=f"{kind}-{cell.id}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deployment", "feature", "mark"), list(cells_of_runners()), indirect=["deployment"]
)
def test_a_feature_under_a_runner(deployment, feature, mark, caplog):
    def start(app, **settings):
        deployment.app = app
        return deployment.new_run(CLIENTS, **settings)

    check_works({feature}, start, deployment.is_simulated)
    is_ignored = any(feature in text and "ignores" in text for text in caplog.messages)
    assert mark == ("ignored" if is_ignored else "✓")


SITE_FLAGS = {
    "secure": ["--secure=min=3"],
    "privacy": ["--privacy=noise=1,clip=1"],
    "local": ["--privacy=noise=1,clip=1,local=true"],
}


@pytest.mark.slow
@pytest.mark.parametrize(("feature", "mark"), column("At a site"))
def test_a_feature_at_a_site(feature, mark):
    """The top has one client, the site. So its model is that of the site's clients."""
    flags = [f"--{key.replace('_', '-')}={x}" for key, x in SETTINGS.get(feature, {}).items()]
    flags = [] if mark == "top" else SITE_FLAGS.get(feature, flags)
    app = APP + (f"\n{inspect.getsource(duration)}app.duration(duration)" * (feature == "duration"))
    with Fleet(app=app) as fleet:
        fleet.start_manager()

        def start_site():
            joins = [f"--join={fleet.join}", "--name=site", f"--clients={CLIENTS}", "--out=site"]
            return fleet.start("run", "app.py", *joins, "--workers=0", *flags)

        def start_top(app, **settings):
            for ended in fleet.processes[1:]:
                ended.ends(0)
            start_site()
            return redpoll.Run(app, ["site"], runner=redpoll.FleetRunner(fleet.admin), **settings)

        if mark == "refused":
            assert f"a site can't use {NAMED.get(feature, feature)}" in start_site().ends(1)
        elif mark == "top":
            check_works({feature}, start_top, is_simulated=False)
        else:
            assert mark == "✓"
            rounds = play(new_run(set(), start_top), set())
            check_models({feature}, rounds)
            assert len(called_in(1)) == {"fraction": 4, "duration": 5}.get(feature, CLIENTS)
            if feature == "secure":
                # A secure sum keeps 28 binary digits after the point.
                words = flat(rounds[0].model) * rounds[0].samples * 2**28
                assert abs(words - words.round()).max() < 1e-3
