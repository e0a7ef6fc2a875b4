"""`@app.duration`: deadlines on a simulated clock, on which nobody sleeps."""

import time

import pytest
import redpoll
from helpers import f32, history


def play(duration, last=2, train=lambda model, ctx: (model + ctx.index, 1), hook=None, **settings):
    app = redpoll.App()
    app.train(train), app.duration(duration)
    app.evaluate(lambda model, ctx: redpoll.Score(1))
    if hook:
        app.round(hook)
    settings = {"model": f32(0), "runner": redpoll.LocalRunner(0)} | settings
    return list(redpoll.Run(app, 4, **settings).rounds(last))


def test_a_round_takes_as_long_as_its_slowest_client_also_after_a_resume():
    def duration(ctx):
        return 1e6 * ctx.index + ctx.round

    clocks = [r.clock for last in (2, 3) for r in play(duration, last, out="out")]
    assert clocks == [3e6 + 1, 6e6 + 3, 9e6 + 6] == [line["clock"] for line in history("out")]


def test_late_clients_and_dropouts_fail_and_are_not_called():
    def train(model, ctx):
        assert ctx.index < 2
        return model + ctx.index, 1

    first, _ = play(lambda ctx: [5, 60, 61, None][ctx.index], 2, train, deadline=60, quorum=0.5)
    assert (first.clock, first.clients, first.model) == (60, ["0", "1"], f32(0.5))
    assert first.failures == {"2": "it missed the deadline of 60 s", "3": "it dropped out"}
    with pytest.raises(redpoll.RoundFailed, match="0 of 4"):
        play(lambda ctx: None)


@pytest.mark.parametrize("workers", [0, 1])
def test_real_time_does_not_count(workers):
    def train(model, ctx):
        time.sleep(0.02)
        return model, 1

    [r] = play(lambda ctx: 0.0005, 1, train, deadline=0.001, runner=redpoll.LocalRunner(workers))
    assert len(r.clients) == 4


def test_an_interval_and_the_pauses_between_tries_pass_on_the_clock():
    assert [r.clock for r in play(lambda ctx: 7, 3, interval=86400)] == [7, 86407, 172807]
    tries = iter([None] * 4 * 12 + [1] * 4)
    [r] = play(lambda ctx: next(tries), 1, retries=12)
    assert r.clock == sum(0.25 * 2**n for n in range(8)) + 2 * 32 + 1


def test_each_train_and_each_try_draws_anew_and_repeats():
    import random

    def hook(model, server):
        return server.train(server.train(model).aggregate()).aggregate()

    def draws(**settings):
        seen = []

        def duration(ctx):
            seen.append(random.random())
            return seen[-1] if seen[-1] < 0.7 else None

        return [r.clock for r in play(duration, 3, hook=hook, retries=50, **settings)], seen

    clocks, seen = draws()
    assert len(set(seen)) == len(seen) > 24 and (clocks, seen) == draws() != draws(seed=1)


@pytest.mark.parametrize(
    ("seconds", "message"),
    [
        (-1, "gave -1.0 for client 0"),
        (float("nan"), "gave NaN"),
        (float("inf"), "a finite time, or a deadline"),
        ("3", "duration's result is refused"),
    ],
)
def test_a_duration_that_is_no_time_is_refused(seconds, message):
    with pytest.raises(redpoll.BadValue, match=message):
        play(lambda ctx: seconds)
