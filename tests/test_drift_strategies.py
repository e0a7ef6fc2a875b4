"""The strategies `scaffold` and `fednova`."""

import numpy as np
import pytest
import redpoll
from helpers import bits, f32, python
from redpoll import Update

INLINE = redpoll.LocalRunner(0)


def scaffold_app(hand_written):
    app = redpoll.App()
    app.init(lambda ctx: {"w": np.zeros(40_000, np.float32), "count": np.array(0)})

    @app.train
    def train(model, ctx):
        own = ctx.state.get("c", 0)
        w = model["w"] - 0.1 * (np.random.randn(40_000).astype("f") - own + ctx.extra["w"])
        change = (model["w"] - w) / 0.1 - ctx.extra["w"]
        ctx.state["c"] = own + change
        extra = eval(ctx.config.get(ctx.client, "{'w': change}"))
        return Update({"w": w, "count": model["count"] + 1}, ctx.index + 1, extra=extra)

    def scaffold(model, server):
        c = server.state.get("c", 0 * model["w"])
        replies = server.train(model, extra={"w": c})
        server.state["c"] = c + replies.sum()["w"] / len(server.clients)
        return replies.aggregate()

    if hand_written:
        app.round(scaffold)
    return app


def test_scaffold_has_the_bits_of_the_hand_written_round_also_after_a_resume():
    own = redpoll.Run(scaffold_app(True), 7, fraction=0.5, runner=INLINE)
    *_, expected = own.rounds(5)
    for last in (2, 5):
        settings = {"strategy": redpoll.strategies.Scaffold(), "out": "out", "runner": INLINE}
        *_, found = redpoll.Run(scaffold_app(False), 7, fraction=0.5, **settings).rounds(last)
    assert bits(found.model) == bits(expected.model)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("None", "there is none"),
        ("{'v': change}", "tensor v is not in the model"),
        ("{'w': change[1:]}", "tensor w has shape [39999]"),
        ("{'w': change * np.nan}", "tensor w of its extra holds a NaN"),
    ],
)
def test_a_bad_change_costs_only_its_client(extra, cause):
    def play(bad):
        settings = {"strategy": "scaffold", "quorum": 0.5, "config": {"1": bad}, "runner": INLINE}
        return list(redpoll.Run(scaffold_app(False), 3, **settings).rounds(3))[-1]

    found = play(extra)
    assert cause in found.failures["1"] and bits(found.model) == bits(play("1 / 0").model)


@pytest.mark.parametrize("strategy", ["scaffold", "fednova"])
def test_a_mistake_of_all_clients_names_them_all(strategy):
    app = redpoll.App()
    app.train(lambda model, ctx: (model, 1))
    with pytest.raises(redpoll.RoundFailed, match="0 of 4 clients"):
        list(redpoll.Run(app, 4, model=f32(0), strategy=strategy, runner=INLINE).rounds(1))


def test_the_change_of_an_integer_buffer_is_ignored():
    def play(extra):
        settings = {"strategy": "scaffold", "config": {"0": extra}, "runner": INLINE}
        return bits(list(redpoll.Run(scaffold_app(False), 2, **settings).rounds(2))[-1].model)

    assert play("{'w': change, 'count': model['count'] / 2}") == play("{'w': change}")


def test_the_control_stays_the_mean_of_the_clients_when_the_roster_grows():
    app, seen = redpoll.App(), []
    app.train(lambda model, ctx: seen.append(ctx.extra[0]) or Update(model, 1, extra=f32(6)))
    for clients, last in [(2, 1), (4, 3)]:
        settings = {"model": f32(0), "strategy": "scaffold", "out": "out", "runner": INLINE}
        list(redpoll.Run(app, clients, **settings).rounds(last))
    assert seen[-1] == (12 + 12 + 6 + 6) / 4


def test_scaffold_needs_a_run():
    with pytest.raises(redpoll.BadValue, match="needs a run"):
        redpoll.aggregate([Update(f32(1), 1, extra=f32(1))], "scaffold")


def test_fednova_follows_its_formula():
    rng = np.random.default_rng(0)
    x, samples, steps = rng.normal(size=50_000), np.array([5, 1, 30]), np.array([2, 9, 40])
    x[7] = -np.inf
    models = x + rng.normal(size=(3, 50_000))
    updates = [
        Update({"w": w, "running_mean": w[:3], "n": np.array(n)}, int(n), {"steps": tau})
        for w, n, tau in zip(models, samples, steps, strict=True)
    ]
    start = {"w": x, "running_mean": x[:3], "n": np.array(0)}
    found = redpoll.aggregate(updates, redpoll.strategies.FedNova(), model=start).model
    p = samples / samples.sum()
    with np.errstate(invalid="ignore"):
        expected = x + (p @ steps) * np.nan_to_num((p / steps) @ (models - x))
    np.testing.assert_allclose(found["w"], expected, atol=1e-12)
    plain = redpoll.aggregate(updates).model
    assert all((found[name] == plain[name]).all() for name in ("running_mean", "n"))
    with pytest.raises(redpoll.BadValue, match="steps from the current model"):
        redpoll.aggregate(updates, "fednova")


@pytest.mark.parametrize("metrics", [{}, {"steps": 0}, {"steps": np.nan}])
def test_a_client_without_steps_costs_only_itself(metrics):
    app = redpoll.App()
    app.train(lambda x, ctx: (x + ctx.index, 1, {"steps": 3} if ctx.index else metrics))
    [r] = redpoll.Run(app, 3, model=f32(0), strategy="fednova", quorum=0.5, runner=INLINE).rounds(1)
    assert r.model == f32(1.5) and "fednova needs the metric steps" in r.failures["0"]


@pytest.mark.parametrize("name", ["scaffold", "fednova"])
def test_a_programs_own_strategy_of_that_name_goes_first(name):
    script = f"""
        import sys, numpy as np, redpoll
        if REGISTERS:
            redpoll.strategies.register("{name}", lambda m, u, s, r: s.setdefault("a", m + 7))
        app = redpoll.App()
        app.train(lambda model, ctx: (model, 1))
        settings = dict(model=np.zeros(1), out="out", runner=redpoll.LocalRunner(0))
        print([r.model for r in redpoll.Run(app, 1, strategy="{name}", **settings).rounds(1)])
    """
    assert python(script.replace("REGISTERS", "True")) == "[array([7.])]\n"
    assert f"of your own called {name}" in python(script.replace("REGISTERS", "False"), status=1)
