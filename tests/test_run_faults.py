"""Faults in the run's own process. test_runner_conformance.py has those of other processes."""

from pathlib import Path

import pytest
from redpoll import Run
from test_run import INLINE, add_index, app_of


def first_time(name):
    path = Path(name)
    return not path.exists() and path.touch() is None


def test_a_retry_asks_only_those_who_failed():
    calls = []

    def train(model, ctx):
        calls.append(ctx.client)
        assert calls.count("1") != 1 or ctx.client != "1"
        return model, 1

    (r,) = Run(app_of(train=train), 3, retries=1, runner=INLINE).rounds(1)
    assert (calls, r.clients, r.failures) == (["0", "1", "2", "1"], ["0", "1", "2"], {})


def test_an_exception_on_the_coordinator_arrives_as_it_is():
    with pytest.raises(ZeroDivisionError):
        Run(app_of(init=lambda ctx: 1 / 0), 1)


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
