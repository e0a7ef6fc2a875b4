"""Rounds that go well."""

import dataclasses
import hashlib
import os
import random
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import bits, every_dtype, f32, history
from redpoll import LocalRunner, Run, Score, Update

INLINE = LocalRunner(workers=0)


def app_of(**hooks):
    app = redpoll.App()
    hooks = {"init": lambda ctx: {"w": f32(0)}, "train": add_index, **hooks}
    for name, hook in hooks.items():
        getattr(app, name)(hook)
    return app


def add_index(model, ctx):
    model["w"] += ctx.index
    return Update(model, ctx.index + 1, {"loss": ctx.index})


@pytest.mark.parametrize("workers", [0, 2])
def test_all_five_hooks(workers):
    app = app_of(
        setup=lambda ctx: ctx.config["base"],
        init=lambda ctx: {"w": f32(ctx.cache)},
        evaluate=lambda model, ctx: Score(
            1 + 2 * (ctx.client == "c"), {"w": model["w"][0] + ctx.index}
        ),
        test=lambda model, ctx: {"gain": model["w"][0] - ctx.cache},
    )
    run = Run(app, ["b", "c"], config={"base": 10}, out="out", runner=LocalRunner(workers))
    (r,) = run.rounds(1)
    w = float(f32(10 + 2 / 3)[0])
    assert (r.number, r.clients, r.samples, r.failures) == (1, ["b", "c"], 3, {})
    assert r.metrics == pytest.approx(
        {"train.loss": 2 / 3, "evaluate.w": w + 0.75, "test.gain": w - 10}
    )
    assert r.client_metrics["b"] == {"train.loss": 0, "evaluate.w": w}
    assert r.model == run.model == redpoll.load("out/model.safetensors") == {"w": w}
    (line,) = history("out")
    assert (line["round"], line["metrics"], line["clients"]) == (1, r.metrics, r.clients)


def test_what_ctx_holds():
    seen = []

    def record(*arguments):
        seen.append(dataclasses.replace(arguments[-1]))

    app = app_of(setup=record, train=lambda m, ctx: record(ctx) or (m, 1), test=record)
    runner = LocalRunner(0, devices=["cuda:1"])
    list(
        Run(app, 2, seed=7, strategy="fedprox:mu=0.5", config={"a": (1,)}, runner=runner).rounds(2)
    )
    assert [(c.client, c.index, c.round) for c in seen] == [
        (None, None, 0),
        *(
            (client, index, round)
            for round in (1, 2)
            for client, index in [("0", 0), ("1", 1), (None, None)]
        ),
    ]
    for ctx in seen:
        assert (ctx.clients, ctx.run_seed, ctx.device) == (2, 7, "cuda:1")
        assert ctx.config == {"a": (1,), "proximal_mu": 0.5}
    assert len({ctx.seed for ctx in seen}) == 7 and all(0 <= ctx.seed < 2**32 for ctx in seen)


def noisy(model, ctx):
    ctx.state["sum"] = ctx.state.get("sum", 0) + random.random() * ctx.cache
    return {"w": model["w"] + np.random.randn(1).astype("f4") + ctx.state["sum"]}, 1 + ctx.index


@pytest.mark.slow
def test_the_same_seed_gives_the_same_file_with_any_workers():
    def digest(workers, seed):
        out = Path(f"{workers}-{seed}")
        app = app_of(setup=lambda ctx: random.random(), train=noisy)
        list(Run(app, 12, fraction=0.5, seed=seed, out=out, runner=LocalRunner(workers)).rounds(5))
        return hashlib.sha256((out / "model.safetensors").read_bytes()).digest()

    assert digest(0, 1) == digest(1, 1) == digest(4, 1) != digest(0, 2)


def test_the_callers_generators_are_left_as_they_were():
    def draws(between):
        random.seed(1)
        np.random.seed(1)
        between()
        return random.random(), np.random.rand()

    app = app_of(setup=lambda ctx: random.random(), train=noisy)
    assert draws(lambda: list(Run(app, 2, runner=INLINE).rounds(1))) == draws(lambda: None)


def test_each_round_picks_its_own_share_of_the_roster():
    rounds = list(Run(app_of(), 100, fraction=0.07, runner=INLINE).rounds(30))
    assert {len(r.clients) for r in rounds} == {7}
    assert len({client for r in rounds for client in r.clients}) > 75


@pytest.mark.parametrize(
    "model", [every_dtype(), list(every_dtype().values())], ids=["dict", "list"]
)
@pytest.mark.slow
def test_any_model_goes_through_workers_and_a_resume(model):
    for last in (1, 2):
        run = Run(app_of(train=lambda m, ctx: (m, 1)), 2, model=model, out="out")
        list(run.rounds(last))
    assert type(run.model) is type(model) and bits(run.model) == bits(model)


def test_state_holds_any_value_and_forgets_changes_in_evaluate():
    value = {"a": [None, True, -(2**70), 0.5, "é", b"\0"], 7: (np.float32(2), {})}

    def train(model, ctx):
        assert repr(ctx.state) == repr({} if ctx.round == 1 else {**value, "by": ctx.client})
        ctx.state = {**value, "by": ctx.client}
        return model, 1

    def evaluate(model, ctx):
        return Score(1, {"own": ctx.state.pop("by") == ctx.client})

    names = ["../up", "a/b", "A/B", "*: {é}", "x" * 1000]
    rounds = list(Run(app_of(train=train, evaluate=evaluate), names, out="out").rounds(3))
    assert [r.metrics for r in rounds] == [{"evaluate.own": 1}] * 3
    assert os.listdir() == ["out"]


def test_a_client_may_sit_a_round_out():
    app = app_of(train=lambda model, ctx: None if ctx.index == 1 else add_index(model, ctx))
    (r,) = Run(app, 3, runner=INLINE).rounds(1)
    assert (r.clients, r.failures, r.model) == (["0", "2"], {}, {"w": 1.5})


def test_evaluation_follows_its_settings_and_the_best_model_is_kept():
    app = app_of(
        train=lambda model, ctx: ({"w": f32(ctx.round)}, 1),
        evaluate=lambda model, ctx: Score(1, {"x": 1}),
        test=lambda model, ctx: {"error": abs(ctx.round - 4)},
    )
    settings = {"evaluate_every": 2, "evaluate_fraction": 0.3, "keep_best": "test.error:min"}
    rounds = [
        r
        for last in (5, 8)
        for r in Run(app, 10, out="out", runner=INLINE, **settings).rounds(last)
    ]
    assert [sum("evaluate.x" in m for m in r.client_metrics.values()) for r in rounds] == [0, 3] * 4
    assert redpoll.load("out/best.safetensors") == {"w": 4}


def test_assignments_to_the_config_apply_from_the_next_round_and_are_checkpointed():
    app = app_of(
        train=lambda model, ctx: Update(model, 1, {"lr": ctx.config["lr"] + ctx.config["more"][0]})
    )

    def start():
        return Run(app, 1, config={"lr": 8, "more": [0]}, out="out", runner=INLINE)

    run = start()
    for _ in run.rounds(2):
        run.config["lr"] /= 2
    with pytest.raises(TypeError, match=r'config\["lr"\] is an object'):
        run.config["lr"] = object()
    assert run.config["lr"] == 2
    run = start()
    for _ in run.rounds(9):
        run.config["more"][0] = 100
        break
    list(start().rounds(4))
    assert [line["metrics"]["train.lr"] for line in history("out")] == [8, 4, 2, 102]
    assert history("out")[1]["changes"] == {"config.lr": {"from": 8, "to": 4}}


def test_without_a_folder_nothing_is_left():
    run = Run(app_of(), 2, runner=INLINE)
    assert [r.number for last in (1, 1, 3) for r in run.rounds(last)] == [1, 2, 3]
    out = run.out
    assert out.is_dir()
    del run
    assert not out.exists() and not os.listdir()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"clients": 0}, ValueError, "clients"),
        ({"clients": "ab"}, TypeError, "clients"),
        ({"clients": ["a", "a"]}, ValueError, "comes twice"),
        ({"fraction": 0}, ValueError, "fraction"),
        ({"fraction": float("nan")}, ValueError, "fraction"),
        ({"quorum": 2}, ValueError, "quorum"),
        ({"deadline": -1}, ValueError, "deadline"),
        ({"retries": -1}, ValueError, "retries"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"keep_best": "train.loss"}, ValueError, ":max or :min"),
        ({"keep_best": "test.accuracy:max"}, ValueError, "no test hook"),
        ({"strategy": "bulyan:faulty=1"}, ValueError, "at least 7"),
        ({"config": {"data": Path()}}, TypeError, "PosixPath"),
        ({"model": {"w": f32(np.nan)}}, ValueError, "NaN"),
        ({"model": "gone.npz"}, FileNotFoundError, "gone.npz"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(settings, error, message):
    with pytest.raises(error, match=message):
        Run(app_of(), **{"clients": 3, "out": "out", **settings})
    assert not os.listdir()


def test_a_value_that_holds_itself_is_refused():
    config = {}
    config["self"] = config
    with pytest.raises(redpoll.BadValue, match="holds itself"):
        Run(app_of(), 1, config=config)
