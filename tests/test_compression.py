"""`compress` and `compress_down`, against the rules written out in NumPy."""

import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from helpers import FLOATS, bits, command, history, write
from runners import Deployment

SCHEMES = ["int8", "int4", "topk:keep=0.01"]
SIZE = 10_001


def quantised(scheme, differences):
    """What the code of these float32 differences stands for."""
    size, top = {"int8": (256, 127), "int4": (64, 7)}.get(scheme, (4096, 127))
    sent = np.zeros_like(differences)
    for start in range(0, len(differences), size):
        block = differences[start : start + size]
        kept = np.arange(len(block))
        if scheme.startswith("topk"):
            count = max(1, round(float(scheme.split("=")[1]) * len(block)))
            kept = np.argsort(-abs(block), kind="stable")[:count]
        if scale := abs(block).max() / np.float32(top):
            sent[start + kept] = np.rint(block[kept] / scale) * scale
    return sent


class Coder:
    """One sender, with its error feedback."""

    def __init__(self, scheme):
        self.scheme, self.lost = scheme, np.float32(0)

    def __call__(self, old, new):
        if self.scheme is None:
            return new
        wanted = (new.astype("f8") - old.astype("f8")).astype("f4") + self.lost
        sent = quantised(self.scheme, wanted)
        self.lost = np.float32(0) if self.scheme == "int8" else wanted - sent
        return (old.astype("f8") + sent).astype(old.dtype)


def trained(w, round, index):
    noise = np.random.default_rng([round, index]).standard_normal(w.shape)
    return (0.9 * w.astype("f8") + noise).astype(w.dtype)


def new_app(dtype=np.float32):
    app = redpoll.App()
    app.init(lambda ctx: {"w": np.zeros(SIZE, dtype)})
    app.train(lambda model, ctx: ({"w": trained(model["w"], ctx.round, ctx.index)}, ctx.index + 1))
    return app


def simulation(app, clients=1, **settings):
    return redpoll.Run(app, clients, runner=redpoll.LocalRunner(0), **settings)


def last_of(run, last):
    return list(run.rounds(last))[-1]


@pytest.mark.parametrize(
    ("up", "down"), [*((x, None) for x in SCHEMES), *((None, x) for x in SCHEMES), ("int4", "int8")]
)
def test_rounds_follow_the_rules(up, down):
    w, clients, server = np.zeros(SIZE, np.float32), [Coder(up) for _ in range(3)], Coder(down)
    for r in simulation(new_app(), 3, compress=up, compress_down=down).rounds(4):
        updates = [code(w, trained(w, r.number, index)) for index, code in enumerate(clients)]
        w = server(w, redpoll.aggregate([(x, n + 1) for n, x in enumerate(updates)]).model)
        assert bits(r.model) == bits({"w": w})
        far = [np.linalg.norm(x - w) for x in updates]
        assert list(r.distances.values()) == pytest.approx(far, rel=1e-5)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [x for x in FLOATS if x != np.float32], ids=str)
def test_other_floats_follow_them_too(scheme, dtype):
    w, code = np.zeros(SIZE, dtype), Coder(scheme)
    for r in simulation(new_app(dtype), compress=scheme).rounds(3):
        expected = code(w, trained(w, r.number, 0))
        w = r.model["w"]
        # NumPy rounds to bfloat16 by way of float32, so twice.
        assert w.dtype == dtype and np.mean(w != expected) <= (dtype.name == "bfloat16") / 1000


def sent_once(scheme, differences):
    app = redpoll.App()
    app.train(lambda model, ctx: (differences, 1))
    return last_of(simulation(app, model=np.zeros_like(differences), compress=scheme), 1).model


def test_halves_round_to_even_and_ties_go_to_the_lower_index():
    differences = np.zeros(4096, np.float32)
    differences[:6] = [7, 0.5, 1.5, 2.5, -0.5, -3.5]
    assert sent_once("int4", differences)[:6].tolist() == [7, 0, 2, 2, 0, -4]
    differences[:] = np.tile([127, -127], 2048)
    assert np.flatnonzero(sent_once("topk", differences)).tolist() == list(range(41))


@pytest.mark.parametrize("setting", ["compress", "compress_down"])
def test_what_travels_exactly(setting):
    def model(seed):
        values = np.random.default_rng(seed).standard_normal((7, 2000)).astype("f")
        values[0, 5] = -np.inf
        values[5] *= np.float32(5e37)
        names = ["mask", "bn.running_var", "named", "small", "counts", "huge", "w"]
        made = dict(zip(names, values, strict=True))
        return made | {"small": values[3, :1023], "counts": (values[4] * 1000).astype("i4")}

    app = redpoll.App()
    app.train(lambda _, ctx: (model(1), 1))
    r = last_of(simulation(app, model=model(0), buffers=["named"], **{setting: "int4"}), 1)
    assert [name for name, x in model(1).items() if (x != r.model[name]).any()] == ["w"]


def test_extras_travel_exactly():
    app, change = redpoll.App(), np.random.default_rng(0).standard_normal(SIZE).astype("f")
    app.train(lambda model, ctx: redpoll.Update(model + change, 1, extra=change))
    app.round(lambda model, server: server.train(model).sum())
    r = last_of(simulation(app, model=0 * change, compress="topk"), 1)
    assert bits([r.model]) == bits([change]) and 4 * SIZE < r.bytes_up < 4.05 * SIZE


@pytest.mark.parametrize(("scheme", "least"), list(zip(SCHEMES, [3.9, 7, 100], strict=True)))
def test_bytes_are_counted_and_shrink(scheme, least):
    plain = list(simulation(new_app(), 2).rounds(2))
    assert [(r.bytes_up, r.bytes_down) for r in plain] == [(8 * SIZE, 8 * SIZE)] * 2
    run = simulation(new_app(), 2, compress=scheme, compress_down=scheme)
    first, second = run.rounds(2)
    assert first.bytes_down == 8 * SIZE
    assert first.bytes_up == second.bytes_up == second.bytes_down <= 8 * SIZE / least
    assert [row["bytes_down"] for row in run.history] == [first.bytes_down, second.bytes_down]


def test_only_a_client_that_has_the_last_model_gets_a_step():
    step, last = last_of(simulation(new_app(), compress="int8"), 1).bytes_up, []
    for r in simulation(new_app(), 4, fraction=0.5, compress_down="int8").rounds(8):
        assert r.bytes_down == sum(step if x in last else 4 * SIZE for x in r.clients)
        last = r.clients


@pytest.mark.parametrize("strategy", ["median", "krum", "fedadam", "diloco"])
def test_a_strategy_sees_the_decoded_updates(strategy):
    w = np.zeros(SIZE, np.float32)
    updates = [({"w": Coder("int4")(w, trained(w, 1, index))}, index + 1) for index in range(5)]
    expected = redpoll.aggregate(updates, strategy, model={"w": w}).model
    r = last_of(simulation(new_app(), 5, strategy=strategy, compress="int4"), 1)
    assert bits(r.model) == bits(expected)


def test_a_round_hook_reads_each_update_against_the_model_that_its_client_was_sent():
    app, seen = new_app(), {}
    starts = {name: np.full(SIZE, int(name) * 10, np.float32) for name in "01"}

    @app.round
    def own(model, server):
        replies = server.train(redpoll.Each({name: {"w": w} for name, w in starts.items()}))
        seen.update({name: update.model["w"] for name, update in replies.items()})
        return model

    last_of(simulation(app, 2, compress="int4"), 1)
    expected = {name: Coder("int4")(w, trained(w, 1, int(name))) for name, w in starts.items()}
    assert bits(seen) == bits(expected)


def test_feedback_outlasts_what_is_not_compressed_and_rolls_back_with_a_refusal(caplog):
    app = redpoll.App()

    @app.train
    def train(model, ctx):
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        if ctx.index == 1 or ctx.round == 2:
            return None if ctx.index == 0 else (model, 1)
        update = {"w": trained(model["w"], ctx.round, 0)}
        if ctx.round == 4:
            update["other"] = update["w"] * np.nan
        return {"other": model["other"]} | update, 1, {"calls": ctx.state["calls"]}

    @app.round
    def own(model, server):
        replies = server.train(model, check=server.round != 3)
        return replies["0"].model if "0" in replies and server.round != 3 else model

    w, code = np.zeros(SIZE, np.float32), Coder("topk:keep=0.01")
    run = simulation(app, 2, model={"w": w, "other": w}, compress="topk", quorum=0.5)
    rounds = list(run.rounds(5))
    assert "tensor other holds a NaN" in rounds[3].failures["0"]
    assert rounds[4].metrics["train.calls"] == 4 and "check=False" in caplog.text
    w = code(w, trained(w, 1, 0))
    assert bits([rounds[4].model["w"]]) == bits([code(w, trained(w, 5, 0))])


def test_an_update_of_another_layout_costs_only_its_sender():
    app = redpoll.App()
    app.train(lambda model, ctx: (np.ones(SIZE - ctx.index, np.float32), 1))
    run = simulation(app, 2, model=np.zeros(SIZE, np.float32), compress="int8", quorum=0.5)
    r = last_of(run, 1)
    assert r.clients == ["0"] and "has shape [10000], expected [10001]" in r.failures["1"]


def test_a_resume_a_backup_and_a_fork_have_both_feedbacks():
    settings = {"compress": "topk", "compress_down": "int4", "keep_every": 2, "fraction": 0.7}
    expected = bits(last_of(simulation(new_app(), 3, **settings), 5).model)
    last_of(simulation(new_app(), 3, out="out", **settings), 2)
    command("backup", "out", "copy")
    for more in [{"out": "out"}, {"out": "copy"}, {"out": "fork", "fork": "out:2"}]:
        assert bits(last_of(simulation(new_app(), 3, **more, **settings), 5).model) == expected
    assert [path.name for path in Path("out/resume").glob("feedback-*")] == ["feedback-5"]
    Path("out/resume/feedback-5").unlink()
    with pytest.raises(redpoll.CannotResume, match="feedback-5 is missing"):
        last_of(simulation(new_app(), 3, out="out", **settings), 6)


@pytest.mark.parametrize("setting", ["compress", "compress_down"])
@pytest.mark.parametrize("between", [None, "int8"])
def test_feedback_does_not_outlast_a_round_without_it(setting, between):
    app = redpoll.App()
    app.train(lambda model, ctx: (model + np.float32(ctx.round == 1), 1))
    for number, scheme in enumerate(["topk", between, "int4", "int4"], 1):
        run = simulation(app, model=np.zeros(4096, "f"), out="out", **{setting: scheme})
        assert last_of(run, number).model.sum() == 41


@pytest.mark.slow
def test_a_tied_model_travels_as_a_step_while_a_worker_is_missing():
    app = """
        import redpoll, torch
        app = redpoll.App()
        app.init(lambda ctx: dict.fromkeys(["embedding", "head"], torch.zeros(10_000)))
        app.train(lambda model, ctx: (dict.fromkeys(model, model["head"] + torch.randn(10_000)), 1))
    """
    flags = ["--rounds=3", "--compress=int8", "--compress-down=int8"]
    with Fleet(app=app) as fleet:
        run = fleet.run("--clients=a,b", "--quorum=0.5", *flags)
        fleet.worker("a", "--save-model=a.safetensors")
        run.ends(0, 120)
    assert [line["bytes_down"] for line in history("out")] == [40_000, 10_160, 10_160]
    assert bits(redpoll.load("a.safetensors")) == bits(redpoll.load("out/model.safetensors"))


def test_tied_tensors_travel_once_and_stay_tied():
    import torch

    def tied(x):
        return collections.OrderedDict(embedding=x, head=x)

    app = redpoll.App()
    app.train(lambda model, ctx: (tied(model["head"] + torch.randn(SIZE)), 1))
    run = simulation(app, model=tied(torch.zeros(SIZE)), compress="int8", compress_down="int8")
    r = last_of(run, 2)
    assert torch.equal(r.model["embedding"], r.model["head"]) and r.model["head"].std() > 1
    assert r.bytes_up < 1.1 * SIZE and r.bytes_down < 1.1 * SIZE


def test_privacy_clips_what_has_been_decoded():
    privacy = redpoll.Privacy(noise=0.001, clip=1)
    r = last_of(simulation(new_app(), privacy=privacy, compress="topk"), 1)
    sent = quantised("topk:keep=0.01", trained(np.zeros(SIZE, np.float32), 1, 0))
    assert r.model["w"] == pytest.approx(sent / np.linalg.norm(sent), abs=0.006)
    assert (r.bytes_up, r.bytes_down) == (0, 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *(
            ({"compress": "topk", "strategy": name}, f"topk:keep=0.01, under which {name}")
            for name in ("median", "trimmed-mean", "bulyan")
        ),
        ({"compress": "int8", "secure": True}, "compress can't go with secure"),
        (
            {"compress": "int8", "privacy": redpoll.Privacy(noise=1, clip=1, local=True)},
            "compress can't go with privacy with local=true",
        ),
        ({"compress": "int2"}, "there are int8, int4, topk"),
        ({"compress": "int8:keep=1"}, "int8 has no options"),
        ({"compress_down": "topk:keep=0"}, "keep must be above 0 and at most 1"),
        ({"compress_down": "topk:keep=nan"}, "keep must be above 0 and at most 1"),
        ({"compress_down": "topk:0.1"}, "as in topk:keep=0.01"),
    ],
)
def test_what_is_refused_before_round_1(settings, words):
    with pytest.raises(redpoll.BadValue, match=words):
        simulation(new_app(), 5, **settings)


def test_a_hook_cannot_take_the_median_of_topk():
    app = new_app()
    app.round(lambda model, server: server.train(model).aggregate("median"))
    with pytest.raises(redpoll.BadValue, match="median would see mostly zeros"):
        last_of(simulation(app, 3, compress="topk"), 1)


APP = """
    import collections
    import numpy as np, redpoll

    app = redpoll.App()
    Pair = collections.namedtuple("Pair", "w b")
    app.init(lambda ctx: {"layer": Pair(np.zeros(100_000, "f"), np.zeros(3)), "name": "net"})

    @app.train
    def train(model, ctx):
        if ctx.index:
            ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        w, b = model["layer"]
        noise = np.random.randn(len(w)).astype("f") * ctx.state.get("calls", 1)
        return model | {"layer": Pair(w + noise, b + 1)}, ctx.index + 1

    app.evaluate(lambda model, ctx: redpoll.Score(1, {"sum": model["layer"].w.sum()}))
"""


@pytest.mark.parametrize(
    "kind",
    ["local", *(pytest.param(x, marks=pytest.mark.slow) for x in ("dask", "store", "fleet"))],
)
def test_every_runner_has_the_same_bits_and_bytes(kind):
    def facts(run):
        rounds = run.rounds(4)
        return [(bits(r.model["layer"]), r.metrics, r.bytes_up, r.bytes_down) for r in rounds]

    with Deployment(kind, ".", APP) as deployment:
        for number, settings in enumerate(
            [
                {"compress": "int4", "compress_down": "int8"},
                {"compress": "topk", "compress_down": "topk", "evaluate_every": 2, "fraction": 0.7},
                {},
            ]
        ):
            expected = facts(simulation(deployment.app, 3, **settings))
            assert facts(deployment.new_run(3, f"out{number}", **settings)) == expected
            # An evaluation has brought the model that the next round starts from.
            assert settings or [x[3] for x in expected] == [x * 400_027 for x in (6, 3, 3, 3)]


def test_the_flags():
    write("app.py", APP)
    flags = ["run", "app.py", "--clients=2", "--workers=0", "--out=out", "--compress=int4"]
    assert "up 109." in command(*flags, "--compress-down=topk:keep=0.5", "--rounds=1")
    assert history("out")[0]["settings"]["compress_down"] == "topk:keep=0.5"
    assert 'compress_down was "topk:keep=0.5" and is now not set' in command(*flags, "--rounds=2")
    shutil.rmtree("out")
    refusal = command(*flags[:5], "--compress-down=int8", "--join=nowhere", status=1)
    assert "a site can't use compress_down" in refusal
