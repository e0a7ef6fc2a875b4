import sys

import numpy as np
import pytest
import redpoll
from helpers import bits, command, f32, run, write
from redpoll.strategies import register


@register("running-sum")
def running_sum(model, updates, state, round, scale=1.0, skip=0):
    state["sum"] = state.get("sum", 0) + sum(u.model["w"] for u in updates[skip:])
    return {"w": state["sum"] * scale + round}


def test_it_gets_options_state_and_the_round():
    aggregator = redpoll.Aggregator("running-sum:scale=10,skip=1")
    for expected in (21, 42):
        aggregator.contribute("b", {"w": f32(2)}, 1)
        aggregator.contribute("a", {"w": f32(500)}, 1)
        assert aggregator.aggregate().model == {"w": expected}
        aggregator = redpoll.Aggregator.restore(aggregator.snapshot())
    with pytest.raises(redpoll.BadValue, match="it takes scale, skip"):
        redpoll.Aggregator("running-sum:scal=2")


def test_it_cannot_change_its_inputs_and_its_result_takes_their_dtypes():
    @register("in-place")
    def step(model, updates, state, round):
        updates[-1].model["n"] += 100
        model["n"] += 100
        return {"n": np.mean([u.model["n"] for u in updates], axis=0)}

    models = [{"n": np.array([n])} for n in (0, 1, 4)]
    out = redpoll.aggregate([(model, 1) for model in models[1:]], "in-place", model=models[0])
    assert bits(out.model) == bits({"n": np.array([2])})
    assert [model["n"] for model in models] == [0, 1, 4]


@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (lambda state: 1 / 0, ZeroDivisionError, "division"),
        (lambda state: None, redpoll.BadValue, "returned None"),
        (lambda state: f32(np.nan), redpoll.BadValue, "NaN"),
        (lambda state: f32(1, 2), redpoll.BadValue, "shape"),
        (lambda state: state.update(x={1}) or f32(1), TypeError, r'state\["x"\] is a set'),
    ],
)
def test_a_failed_step_changes_nothing(fail, error, message):
    failures = [fail]

    @register("flaky")
    def step(model, updates, state, round):
        state["calls"] = state.get("calls", 0) + 1
        return failures.pop()(state) if failures else f32(state["calls"] + round)

    aggregator = redpoll.Aggregator("flaky")
    aggregator.contribute("a", f32(0), 1)
    with pytest.raises(error, match=message):
        aggregator.aggregate()
    assert aggregator.aggregate().model == 2


def test_it_may_use_the_built_in_ones_but_not_its_own_aggregator():
    register("halved", lambda model, updates, *_: redpoll.aggregate(updates, "median").model / 2)
    assert redpoll.aggregate([(f32(x), 1) for x in (1, 4, 9)], "halved").model == 2
    register("circular", lambda *_: aggregator.aggregate())
    aggregator = redpoll.Aggregator("circular")
    aggregator.contribute("a", f32(0), 1)
    with pytest.raises(redpoll.RunError, match="that is calling it"):
        aggregator.aggregate()


@pytest.mark.parametrize("name", ["fedavg", "a:b", ""])
def test_names_that_would_clash_are_refused(name):
    with pytest.raises(redpoll.BadValue):
        register(name, running_sum)


def test_its_state_is_checkpointed_with_a_run():
    app = redpoll.App()
    app.train(lambda model, ctx: ({"w": f32(ctx.index)}, 1))
    for last in (2, 5):
        run = redpoll.Run(app, 3, model={"w": f32(0)}, strategy="running-sum", out="out")
        list(run.rounds(last))
    assert run.model == {"w": 5 * 3 + 5}


def test_on_the_command_line():
    code = """
        import redpoll

        @redpoll.strategies.register("count")
        def step(model, updates, state, round):
            state["seen"] = state.get("seen", 0) + len(updates)
            return updates[0].model + state["seen"]
    """
    np.save("a.npy", f32(0))
    flags = ["--import", write("mine.py", code), "--strategy", "count", "--state", "state"]
    for expected in (2, 4):
        command("aggregate", "a.npy", "a.npy", "-o", "out.npy", *flags)
        assert np.load("out.npy") == expected


FORKING = """
    import os, numpy as np, redpoll

    app = redpoll.App()
    app.init(lambda ctx: {"w": np.zeros(400_000, np.float32)})
    app.train(lambda model, ctx: ({"w": 0 * model["w"] + 100 * ctx.round + ctx.index}, 1))
    reader, writer = os.pipe()

    @redpoll.strategies.register("forking")
    def forking(model, updates, state, round):
        if round == 1 and os.fork() == 0:
            os.close(writer), os.read(reader, 1)
            print([float(update.model["w"][1000]) for update in updates], flush=True)
            os._exit(0)
        return updates[0].model

    if __name__ == "__main__":
        list(redpoll.Run(app, 2, strategy="forking").rounds(3))
        os.write(writer, b"x")
"""


def test_a_fork_of_it_reads_its_own_rounds_updates_after_later_rounds():
    assert "[100.0, 101.0]" in run([sys.executable, write("app.py", FORKING)])
