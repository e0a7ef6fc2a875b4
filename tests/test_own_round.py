"""`@app.round`: its `Server`, its `Replies`, and what a crash or a bad reply does to them."""

import logging
import random
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import bits, command, f32, history
from redpoll import Each, Update


def counting(model, ctx):
    """Adds its index to the model, counts its accepted calls, and tells what it has seen."""
    ctx.state["calls"] = ctx.state.get("calls", 0) + 1
    seen = {"calls": ctx.state["calls"], "seed": ctx.seed, "random": np.random.rand()}
    return Update(model + ctx.index, ctx.index + 1, seen, extra=ctx.extra)


def new_run(hook=None, train=counting, clients=3, model=None, **settings):
    app = redpoll.App()
    app.train(train)
    app.evaluate(lambda model, ctx: redpoll.Score(1, {"seed": ctx.seed}))
    app.query(lambda value, ctx: {"state": ctx.state, "value": value, **ctx.config}, name="show")
    if hook:
        app.round(hook)
    model = f32(0) if model is None else model
    return redpoll.Run(app, clients, model=model, runner=redpoll.LocalRunner(0), **settings)


def play(hook, last=1, *arguments, **settings):
    return list(new_run(hook, *arguments, **settings).rounds(last))


def plain(model, server):
    return server.train(model).aggregate()


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", "median", "krum"])
def test_the_one_line_round_is_the_built_in_one(strategy):
    redpoll.save({"w": f32(1, 2)}, "first.safetensors", metadata={"study": "x"})

    def train(model, ctx):
        return Update({"w": model["w"] + np.random.rand(2).astype("f")}, 1 + ctx.seed % 5, {"a": 1})

    for out, hook in [("own", plain), ("built-in", None)]:
        settings = {"fraction": 0.6, "strategy": strategy, "model": "first.safetensors"}
        play(hook, 2, train, 7, out=out, **settings), play(hook, 4, train, 7, out=out, **settings)
    for own, built_in in zip(history("own"), history("built-in"), strict=True):
        keys = own.keys() - {"time", "seconds", "timeline", "first_calls", "run"}
        assert all(own[key] == built_in[key] for key in keys)
    assert (
        Path("own/model.safetensors").read_bytes()
        == Path("built-in/model.safetensors").read_bytes()
    )


def test_what_the_server_knows():
    seen = []

    def hook(model, server):
        seen.append((server.round, server.clients, server.pick(), server.pick(0.2), server.seed))
        assert np.random.rand() == np.random.RandomState(server.seed).rand()
        return plain(model, server)

    rounds = play(hook, 2, clients=10, fraction=0.5)
    for (number, clients, picked, fewer, _), r in zip(seen, rounds, strict=True):
        assert (number, clients, picked) == (r.number, list("0123456789"), r.clients)
        assert len(fewer) == 2 and set(fewer) < set(picked)
    assert seen[0][4] != seen[1][4]


def test_replies_are_a_mapping_in_name_order():
    def train(model, ctx):
        if ctx.index == 3:
            raise KeyError("no data")
        return (
            None if ctx.index == 4 else Update(model + ctx.index, 2, {"i": ctx.index}, [ctx.index])
        )

    def hook(model, server):
        replies, names = server.train(model), sorted(set(server.clients) - {"3", "4"})
        assert list(replies) == names and names[:3] == ["0", "1", "10"] and len(replies) == 10
        assert "3" not in replies and 3 not in replies and replies.get("4") is None
        assert replies["10"] == Update(f32(10), 2, {"i": 10}, [10], "10")
        assert list(replies.failures) == ["3"] and "no data" in replies.failures["3"]
        assert (replies.samples, replies.metrics, replies.sum()) == (20, {"i": 5.9}, [59])
        assert replies.aggregate("median") == f32(6.5)
        assert server.evaluate(model, ["2"])["2"].samples == 1
        return sum(update.model for update in replies.values())

    [r] = play(hook, 1, train, 12, quorum=0.5)
    assert r.model == f32(59) and list(r.failures) == ["3"]


def test_updates_that_a_hook_combines_itself_are_still_described():
    [r] = play(lambda model, server: max(u.model for u in server.train(model).values()))
    assert (r.clients, r.samples, r.distances) == (["0", "1", "2"], 6, {"0": 2, "1": 1, "2": 0})


def test_each_gives_clients_their_own_and_picks_them():
    def hook(model, server):
        big = np.arange(50_000.0)
        replies = server.train(Each({"0": f32(10), "2": f32(20)}), extra=Each({"0": "a", "2": big}))
        assert [(u.client, u.model[0]) for u in replies.values()] == [("0", 10), ("2", 22)]
        assert replies["0"].extra == "a" and (replies["2"].extra == big).all()
        values = server.ask("show", Each({"1": None, "2": 5}), clients=["2"])
        assert [reply["value"] for reply in values.values()] == [5]
        with pytest.raises(redpoll.BadValue, match="fedadam steps from one model"):
            replies.aggregate("fedadam")
        return replies.aggregate()

    [r] = play(hook)
    assert r.model == f32((10 + 3 * 22) / 4) and r.clients == ["0", "2"]


def test_later_calls_see_accepted_state_and_have_seeds_of_their_own():
    seeds = []

    def hook(model, server):
        assert server.ask("show")["0"]["state"] == ({} if server.round == 1 else {"calls": 3})
        for clients in (None, ["0"], ["0", "1"]):
            seeds.append(server.train(model, clients)["0"].metrics["seed"])
        assert server.ask("show")["0"]["state"] == {"calls": 3 * server.round}
        seeds.append(server.evaluate(model)["0"].metrics["seed"])
        return model

    first, second = play(hook, 2)
    built_in = play(None)[0].client_metrics["0"]
    assert seeds[0] == built_in["train.seed"] and len(set(seeds)) == 8
    assert first.client_metrics["0"]["evaluate.seed"] == built_in["evaluate.seed"]
    assert (second.clients, second.samples) == (["0", "1"], 3)
    assert [second.client_metrics[x].get("train.calls") for x in "012"] == [6, 4, None]


def test_a_round_that_fails_between_calls_is_replayed_from_its_start():
    def hook(model, server):
        server.state["rounds"] = server.state.get("rounds", 0) + 1
        server.config["lr"] = server.config.get("lr", 1) / 2
        model += 1
        for call in range(4):
            model = server.train(model).aggregate("fedavgm" if call == 0 else None)
            if Path("fail").exists() and (server.round, call) == (2, 2):
                raise ZeroDivisionError
        server.log("rounds", server.state["rounds"])
        return model

    Path("fail").touch()
    run = new_run(hook, out="out")
    with pytest.raises(ZeroDivisionError):
        list(run.rounds(3))
    assert (run.round, run.config, run.ask("show")["0"]["state"]) == (1, {"lr": 0.5}, {"calls": 4})
    Path("fail").unlink()
    shutil.copytree("out", "copy"), command("backup", "out", "backup")
    calm = play(hook, 3)[-1]
    for *_, last in (run.rounds(3), play(hook, 3, out="copy"), play(hook, 3, out="backup")):
        assert bits([last.model]) == bits([calm.model]) and last.metrics == calm.metrics
    assert calm.metrics["server.rounds"] == 3 and run.config == {"lr": 0.125}


def test_clients_see_the_config_from_the_next_call_on():
    def hook(model, server):
        before = server.ask("show")["0"].get("lr")
        server.config["lr"] = server.round
        server.log("seen", [before, server.ask("show")["0"]["lr"]])
        return model

    run, seen = new_run(hook, config={"lr": -1}), []
    for r in run.rounds(2):
        seen += [r.metrics["server.seen.0"], r.metrics["server.seen.1"], run.config["lr"]]
        run.config["lr"] = 10
    assert seen == [-1, 1, 1, 10, 2, 2]


def test_last_is_the_same_after_a_resume():
    seen = []

    def train(model, ctx):
        odd = {"a": [np.inf, -np.inf, 0.1][ctx.index], "b": np.nan}
        return model + ctx.index, 1, odd | {"h": redpoll.metrics.Histogram([1], [0, np.inf])}

    def hook(model, server):
        last = server.last
        fields = last and {**vars(last), "seconds": 0, "_model": 0, "model": last.model}
        seen.append(repr(fields))
        return plain(model, server)

    play(hook, 2, train), play(hook, 1, train, out="out"), play(hook, 2, train, out="out")
    assert seen[:2] == seen[2:] and seen[0] == "None"
    assert "'train.a': -inf" in seen[1] and "Histogram(" in seen[1]


def test_stop_lasts_and_log_can_decide_the_best(caplog):
    def hook(model, server):
        server.log("gap", abs(server.round - 2))
        if server.round == 3:
            server.stop()
        return model + 1

    assert [r.number for r in play(hook, 9, out="out", keep_best="server.gap:min")] == [1, 2, 3]
    assert redpoll.load("out/best.safetensors")["0"] == f32(2)
    caplog.clear()
    assert play(hook, 9, out="out", keep_best="server.gap:min") == []
    assert "has stopped the run after round 3" in caplog.text


@pytest.mark.parametrize(
    "grow",
    [
        lambda model, part: model + part.encode(),
        lambda model, part: {"trees": [model, part], 7: None},
        lambda model, part: part * 2,
        lambda model, part: (*model, np.ones(len(model) + 1)),
        lambda model, part: np.arange(len(model) + 1),
    ],
)
def test_a_model_of_any_shape_outlasts_a_resume(grow):
    def hook(model, server):
        replies = server.train(model, check=False)
        return grow(model, "".join(update.model for update in replies.values()))

    def train(model, ctx):
        return f"{ctx.round}{ctx.client}", 1

    calm = play(hook, 3, train, model=b"")[-1].model
    play(hook, 2, train, model=b"", out="out")
    assert repr(play(hook, 3, train, model=b"", out="out")[-1].model) == repr(calm)
    if not isinstance(calm, tuple | np.ndarray):
        assert redpoll.load("out/model.safetensors") == calm
        assert "not named tensors" in command("inspect", "out/model.safetensors", status=1)
        with pytest.raises(redpoll.BadUpdate, match=r"a model is a mapping|not an array"):
            redpoll.aggregate([("out/model.safetensors", 1)])


def test_torch_tensors_keep_their_kind_when_the_model_grows():
    import torch

    def hook(model, server):
        return [*model, torch.ones(2) * len(model), np.ones(1)]

    play(hook, 1, model=[], out="out")
    kinds = [type(x) for x in play(hook, 2, model=[], out="out")[0].model]
    assert kinds == [torch.Tensor, np.ndarray] * 2


def test_a_resume_still_compares_a_layout_that_the_hook_has_kept():
    play(plain, 1, out="out")
    with pytest.raises(redpoll.CannotResume, match="another layout"):
        new_run(plain, model=f32(0, 0), out="out")


def test_aggregate_steps_from_what_was_sent_even_if_the_hook_changes_that():
    def hook(model, server):
        model += 8
        replies = server.train(model, ["2"])
        model += 100
        return replies.aggregate("fedavgm:lr=0.5")

    assert play(hook)[0].model == f32(9)


def test_a_nan_that_no_checked_train_would_meet_is_warned_of(caplog):
    assert len(play(lambda model, server: model * np.nan, 2)) == 2
    assert caplog.text.count("holds a NaN") == 1


def test_an_empty_call_brings_nothing():
    def hook(model, server):
        replies = server.train(model + 1, [])
        assert (len(replies), replies.sum(), replies.metrics) == (0, 0, {})
        return replies.aggregate()

    assert play(hook)[0].model == f32(1)


def test_a_strategy_with_state_aggregates_once_in_a_round():
    redpoll.strategies.register("stateless", lambda model, updates, state, round: updates[0].model)

    def hook(model, server):
        replies = server.train(model)
        for strategy in ["median", "stateless"] * 2 + ["fedadam", None]:
            replies.aggregate(strategy)
        for strategy in ["fedadam:lr=1", None]:
            with pytest.raises(
                redpoll.BadValue, match="keeps state, so it can aggregate only once"
            ):
                server.train(model).aggregate(strategy)
        return model

    assert len(play(hook, 2, strategy="fedyogi")) == 2


@pytest.mark.parametrize("strategy", ["fedavg", "fedavgm:momentum=0.5"])
def test_a_schedule_of_options_keeps_the_strategys_state(strategy):
    def hook(model, server):
        return server.train(model, ["1"]).aggregate(f"fedavgm:momentum=0.5,lr={server.round}")

    play(hook, 2, out="out", strategy=strategy)
    # Each update is 1 ahead, so the momentum is 1, 1.5 and 1.75.
    assert play(hook, 3, out="out", strategy=strategy)[0].model == f32(1 + 2 * 1.5 + 3 * 1.75)


def test_tensors_that_swap_their_names_are_another_model():
    def train(model, ctx):
        return model, 1, {"a": model["a"][0]}

    def hook(model, server):
        swapped = dict(zip(reversed(model), model.values(), strict=True))
        assert server.train(swapped).metrics["a"] == swapped["a"] != model["a"]
        return swapped

    first = {"a": f32(1), "b": f32(2)}
    for number, expected in [(1, {"b": 1, "a": 2}), (2, {"a": 1, "b": 2})]:
        [r] = play(hook, number, train, model=first, out="out")
        assert list(r.model.items()) == list(expected.items())


def test_each_may_send_one_layout_in_two_orders():
    def hook(model, server):
        models = Each({"0": {"a": f32(0), "b": f32(10)}, "1": {"b": f32(20), "a": f32(2)}})
        return server.train(models).aggregate()

    [r] = play(hook, 1, lambda model, ctx: (model, 1))
    assert r.model == {"a": f32(1), "b": f32(15)}


def test_an_error_after_the_commit_does_not_undo_the_hooks_config():
    def hook(model, server):
        server.config["rounds"] = server.config["rounds"] + 1
        if server.round == 2:
            (
                Path("out/model.safetensors").unlink(),
                Path("out/model.safetensors/x").mkdir(parents=True),
            )
        return model

    run = new_run(hook, out="out", config={"rounds": 0})
    with pytest.raises(OSError, match=r"model\.safetensors"):
        list(run.rounds(3))
    assert (run.round, run.config) == (2, {"rounds": 2})
    shutil.rmtree("out/model.safetensors")
    assert len(list(run.rounds(3))) == 1 and run.config == {"rounds": 3}


def test_other_threads_do_not_move_the_hooks_random_numbers_during_a_call():
    def train(model, ctx):
        Path("started").touch()
        while not Path("drawn").exists():
            time.sleep(0.01)
        return model, 1

    def draw():
        while not Path("started").exists():
            time.sleep(0.01)
        random.random(), Path("drawn").touch()

    def hook(model, server):
        threading.Thread(target=draw, daemon=True).start()
        server.train(model)
        assert random.random() == random.Random(server.seed).random()
        return model

    app = redpoll.App()
    app.train(train), app.round(hook)
    run = redpoll.Run(app, 1, model=f32(0), runner=redpoll.LocalRunner(1), deadline=60)
    assert len(list(run.rounds(1))) == 1


def test_a_strategy_of_ones_own_sees_extras_clients_and_pooled_metrics():
    seen = []

    @redpoll.strategies.register("curious")
    def step(model, updates, state, round):
        seen.extend((u.client, u.extra, u.metrics) for u in updates)
        return updates[0].model

    def train(model, ctx):
        return Update(model, 1, {"n": redpoll.metrics.Sum(2), "a": 1}, extra={"of": ctx.client})

    play(None, 1, train, 2, strategy="curious")
    metrics = {"n": redpoll.metrics.Sum(2), "a": 1}
    assert seen == [("0", {"of": "0"}, metrics), ("1", {"of": "1"}, metrics)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("server.train(model, ['0', 'x'])", redpoll.BadValue, "no client called x; the clients"),
        ("server.train(Each({'9': model}))", redpoll.BadValue, "no client called 9"),
        ("server.train(model, ['0', '0'])", redpoll.BadValue, "client 0 comes twice"),
        ("server.train(model, '0')", TypeError, "a list of names"),
        ("server.train(model, [0])", TypeError, "a client's name must be a string"),
        (
            "server.train(model, ['1'], extra=Each({'0': 1}))",
            redpoll.BadValue,
            "value for client 1",
        ),
        ("server.train(b'trees')", redpoll.BadValue, "check=False"),
        ("server.train(model * np.nan)", redpoll.BadValue, "holds a NaN"),
        ("server.train(model, extra={1})", TypeError, "the extra is a set"),
        ("server.train(model, check=False).aggregate()", redpoll.BadValue, "can't be aggregated"),
        ("server.train(model).sum()", redpoll.BadValue, "no extras"),
        ("server.train(model).aggregate('scaffold')", redpoll.BadValue, "the run's strategy"),
        ("server.train(model).aggregate() * np.nan", redpoll.BadValue, "result is refused.*NaN"),
        ("server.evaluate(model).sum()", redpoll.BadValue, "scores have no sum"),
        ("server.ask('shwo')", redpoll.BadValue, "no query called shwo; it has show"),
        ("server.ask('show').aggregate()", redpoll.BadValue, "only the replies of train"),
        ("server.ask('show', 'a').sum()", redpoll.BadValue, r'value\["value"\] is a string'),
        ("server.pick(0)", redpoll.BadValue, "fraction must be above 0"),
        ("server.log('a', 'text')", redpoll.BadValue, "metric a is a string"),
        ("server.train(model) and None", redpoll.BadValue, "round returned None"),
        ("server.train(model)", redpoll.BadValue, "take their aggregate"),
        ("{1}", redpoll.BadValue, "round's result is refused"),
        ("server.state.update(a=[{1}]) or model", TypeError, r'state\["a"\]\[0\] is a set'),
        ("server.config.update(a=print) or model", TypeError, r'server.config\["a"\]'),
        ("server.train(model) and 1 / 0", ZeroDivisionError, "division"),
        ("run.ask('show')", redpoll.RunError, "through its server"),
    ],
)
def test_a_mistake_of_the_hook_is_named_and_loses_nothing(call, error, message):
    def hook(model, server):
        if server.round == 2 and not Path("mended").exists():
            return eval(call, globals() | {"model": model, "server": server, "run": run})
        return plain(model, server)

    run = new_run(hook)
    with pytest.raises(error, match=message):
        list(run.rounds(2))
    Path("mended").touch()
    [r] = run.rounds(2)
    assert r.metrics == play(None, 2)[-1].metrics


@pytest.mark.parametrize("use", ["server.clients", "server.state", "len(replies)", "replies.sum()"])
@pytest.mark.parametrize("in_a_later_round", [False, True])
def test_a_server_and_its_replies_end_with_their_round(use, in_a_later_round):
    kept = {}

    def hook(model, server):
        if kept:
            eval(use, kept)
        kept.update(server=server, replies=server.train(model, extra=1), state=server.state)
        return model

    with pytest.raises(redpoll.BadValue, match="used after their round"):
        play(hook, 1 + in_a_later_round), eval(use, kept)


def odd_extra(extra):
    def train(model, ctx):
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        return Update(model + ctx.index, 1, extra=extra if ctx.index == 0 else {"c": f32(1, 2)})

    return train


def summing(model, server):
    replies = server.train(model)
    server.log("sum", replies.sum()["c"].tolist())
    return replies.aggregate()


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"c": f32(1)}, '["c"] has shape [1], expected [2]'),
        ({"c": np.ones(2)}, '["c"] has dtype float64, expected float32'),
        ({"d": f32(1, 2)}, '["c"] is missing'),
        ({"c": f32(1, 2), "d": 1}, '["d"] is not expected'),
        ({"c": f32(1, np.nan)}, '["c"] holds a NaN or an infinity'),
        ({"c": "text"}, '["c"] is a string'),
        (None, " is None, expected a dict"),
    ],
)
def test_an_extra_that_does_not_fit_costs_only_its_client(extra, cause):
    with pytest.raises(redpoll.RoundFailed) as failed:
        play(summing, 1, odd_extra(extra))
    assert list(failed.value.failures) == ["0"] and f"its extra{cause}" in str(failed.value)
    run = new_run(summing, odd_extra(extra), quorum=0.5)
    [r] = run.rounds(1)
    assert (r.clients, r.model, r.metrics["server.sum.1"]) == (["1", "2"], f32(1.5), 4)
    assert cause in r.failures["0"]
    assert [reply["state"] for reply in run.ask("show").values()] == [
        {},
        {"calls": 1},
        {"calls": 1},
    ]


def test_a_sum_after_the_aggregate_warns_of_whom_it_refuses(caplog):
    def hook(model, server):
        replies = server.train(model)
        model, _ = replies.aggregate(), replies.sum()
        return model

    play(summing, 1, odd_extra(None), quorum=0.5)
    assert "take the sum first" not in caplog.text
    play(hook, 1, odd_extra(None), quorum=0.5)
    assert "take the sum first" in caplog.text


def test_replies_that_have_lost_their_quorum_stay_without():
    def hook(model, server):
        replies = server.train(model)
        with pytest.raises(redpoll.RoundFailed):
            replies.sum()
        return replies.aggregate()

    with pytest.raises(redpoll.RoundFailed, match="2 of 3"):
        play(hook, 1, odd_extra(None))


def test_a_control_that_scaffold_does_not_follow_up_is_warned_of(caplog):
    def twice(model, server):
        return plain(server.train(model).aggregate("fedavg"), server)

    play(plain, 2, strategy="scaffold")
    assert "no longer follows" not in caplog.text
    play(twice, 2, strategy="scaffold")
    assert caplog.text.count("no longer follows") == 1


@pytest.mark.parametrize("reply", ["np.zeros(3000)", "[None] * 2**20"])
def test_a_reply_past_max_reply_costs_only_its_client(reply):
    def train(model, ctx):
        return eval(reply) if ctx.index == 1 else b"x" * 1000, 1

    def hook(model, server):
        return len(server.train(model, check=False))

    most = 2000 if "np" in reply else 2**25
    [r] = play(hook, 1, train, quorum=0.5, max_reply=most)
    assert r.model == 2 and "max_reply allows" in r.failures["1"]
    assert play(hook, 1, train, max_reply=2**27)[0].model == 3


def test_a_hook_can_go_on_after_a_call_without_quorum(caplog):
    def train(model, ctx):
        update = counting(model, ctx)
        return 1 / 0 if ctx.index == 2 else update

    def hook(model, server):
        with pytest.raises(redpoll.RoundFailed, match="2 of 3 clients succeeded"):
            server.train(model)
        return server.train(model, ["0", "1"]).aggregate()

    with caplog.at_level(logging.WARNING):
        [r] = play(hook, 1, train)
    assert r.metrics["train.calls"] == 1 and "ZeroDivisionError" in r.failures["2"]


def test_a_hook_can_not_go_on_after_the_disk_has_failed():
    def train(model, ctx):
        raise OSError(28, "No space left on device")

    def hook(model, server):
        with pytest.raises(OSError, match="No space"):
            server.train(model)
        return model

    with pytest.raises(redpoll.BadValue, match=r"can't go on after this error.*disk"):
        play(hook, 1, train)


def test_retries_apply_to_each_call():
    def train(model, ctx):
        flag = Path(f"{ctx.client}-{ctx.extra}")
        return Update(model, 1) if flag.exists() else flag.touch() or 1 / 0

    def hook(model, server):
        assert [len(server.train(model, extra=call)) for call in range(3)] == [3] * 3
        return model

    assert play(hook, 1, train, retries=1)[0].failures == {}
