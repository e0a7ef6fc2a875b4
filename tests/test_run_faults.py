"""Clients that raise, crash, hang or send nonsense."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import f32, history, is_alive, wait_until
from redpoll import LocalRunner, Run
from test_run import INLINE, add_index, app_of


def client_1_does(misdeed):
    return app_of(
        train=lambda model, ctx: misdeed(model, ctx) if ctx.index == 1 else add_index(model, ctx)
    )


def read_the_data(model, ctx):
    raise KeyError("no such patient")


def first_time(name):
    path = Path(name)
    return not path.exists() and path.touch() is None


@pytest.mark.parametrize(
    ("misdeed", "causes"),
    [
        (read_the_data, ["Traceback", "in read_the_data", "KeyError: 'no such patient'"]),
        (lambda m, ctx: exit(3), ["SystemExit: 3"]),
        (lambda m, ctx: os._exit(3), ["crashed twice", "exit status: 3"]),
        (lambda m, ctx: os.kill(os.getpid(), 9), ["SIGKILL"]),
        (lambda m, ctx: ctypes.string_at(0), ["SIGSEGV", "test_run_faults.py"]),
        (lambda m, ctx: input(), ["EOFError"]),
        (lambda m, ctx: ({"w": f32(np.nan)}, 1), ["tensor w holds a NaN"]),
        (lambda m, ctx: ({"w": f32(1, 2)}, 1), ["shape [2]"]),
        (lambda m, ctx: (m, 0), ["positive integer"]),
        (lambda m, ctx: m, ["a pair (model, samples), not a dict"]),
        (lambda m, ctx: ctx.state.update(f=print) or (m, 1), ['ctx.state["f"] is a builtin']),
    ],
)
@pytest.mark.slow
def test_a_failed_client_is_named_with_its_cause(misdeed, causes, caplog):
    (r,) = Run(client_1_does(misdeed), 3, quorum=0.6, out="out").rounds(1)
    assert (r.clients, list(r.failures), r.model) == (["0", "2"], ["1"], {"w": 1.5})
    assert all(cause in r.failures["1"] for cause in causes), r.failures
    assert history("out")[0]["failures"] == r.failures
    assert "client 1" in caplog.text


def test_without_a_quorum_nothing_is_committed():
    run = Run(client_1_does(read_the_data), 3, retries=1, out="out")
    with pytest.raises(redpoll.RoundFailed, match=r"(?s)2 of 3.*client 1: Traceback") as caught:
        list(run.rounds(1))
    assert (caught.value.round, list(caught.value.failures), run.round) == (1, ["1"], 0)
    assert not Path("out/model.safetensors").exists()
    assert [r.number for r in Run(app_of(), 3, out="out", runner=INLINE).rounds(1)] == [1]


def test_one_crash_is_forgiven():
    app = client_1_does(lambda m, ctx: os._exit(1) if first_time("crashed") else add_index(m, ctx))
    (r,) = Run(app, 3).rounds(1)
    assert (r.clients, r.failures) == (["0", "1", "2"], {})


def test_a_retry_asks_only_those_who_failed():
    calls = []

    def train(model, ctx):
        calls.append(ctx.client)
        assert calls.count("1") != 1 or ctx.client != "1"
        return model, 1

    (r,) = Run(app_of(train=train), 3, retries=1, runner=INLINE).rounds(1)
    assert (calls, r.clients, r.failures) == (["0", "1", "2", "1"], ["0", "1", "2"], {})


def test_the_state_of_a_refused_update_is_rolled_back():
    def train(model, ctx):
        ctx.state["rounds"] = [*ctx.state.get("rounds", []), ctx.round]
        bad = ctx.round in (2, 3) and ctx.index == 1
        return redpoll.Update(
            {"w": f32(np.nan if bad else 0)}, 1, {"sum": sum(ctx.state["rounds"])}
        )

    *_, last = Run(app_of(train=train), 2, quorum=0.5).rounds(4)
    assert last.client_metrics == {"0": {"train.sum": 10}, "1": {"train.sum": 5}}


def test_a_deadline_ends_a_straggler_with_its_children():
    def hang(model, ctx):
        if ctx.round == 1:
            Path("pids").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '200']).pid}")
            time.sleep(200)
        return model, 1

    rounds = Run(client_1_does(hang), 3, quorum=0.5, deadline=3, runner=LocalRunner(2)).rounds(2)
    assert next(rounds).failures == {"1": "it missed the deadline of 3 s"}
    wait_until(lambda: not any(map(is_alive, Path("pids").read_text().split())))
    assert [r.clients for r in rounds] == [["0", "1", "2"]]


def test_a_failed_evaluation_costs_no_training():
    app = app_of(
        evaluate=lambda m, ctx: 1 / ctx.index and redpoll.Score(1, {"x": 1}), test=read_the_data
    )
    (r,) = Run(app, 2).rounds(1)
    assert r.clients == ["0", "1"] and r.metrics["evaluate.x"] == 1
    assert "in evaluate" in r.failures["0"] and "no such patient" in r.failures["coordinator"]


def test_an_exception_on_the_coordinator_arrives_as_it_is():
    with pytest.raises(ZeroDivisionError):
        Run(app_of(init=lambda ctx: 1 / 0), 1)


@pytest.mark.parametrize(
    ("setup", "cause"),
    [(lambda ctx: 1 / 0, "ZeroDivision"), (lambda ctx: os._exit(4), "status: 4")],
)
@pytest.mark.slow
def test_workers_that_cannot_start_end_the_run(setup, cause):
    with pytest.raises(redpoll.RunError, match=f"(?s)could not start.*{cause}"):
        list(Run(app_of(setup=setup), 3, model={"w": f32(0)}).rounds(1))


@pytest.mark.parametrize("hook", ["train", "test"])
def test_ctrl_c_in_a_hook_stops_the_run_and_fails_no_client(hook):
    def interrupt(model, ctx):
        if first_time("interrupted"):
            raise KeyboardInterrupt
        return add_index(model, ctx) if hook == "train" else {}

    run = Run(app_of(**{hook: interrupt}), 3, quorum=0.1, runner=INLINE)
    with pytest.raises(KeyboardInterrupt):
        list(run.rounds(1))
    assert [(r.number, r.failures) for r in run.rounds(1)] == [(1, {})]
