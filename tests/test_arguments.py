"""Arguments that are nearly right: each is read as meant, or its message says what to write."""

import json
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import command, write
from redpoll import BadValue, Mapper, strategies

APP = """
    import json, numpy as np, redpoll
    app = redpoll.App()

    @app.train
    def train(model, ctx):
        json.dump(dict(ctx.config), open("config.json", "w"))
        return model, 1

    app.init(lambda ctx: np.zeros(1))
"""


def config_of(*flags):
    """What the command warns of, and the config that a client then has."""
    write("app.py", APP)
    out = f"--out=runs/{len(list(Path().glob('runs/*')))}"
    said = command("run", "app.py", "--clients=1", "--rounds=1", "--workers=0", out, *flags)
    return said, json.loads(Path("config.json").read_text())


def test_a_config_that_is_read_as_text_gets_a_spelling_that_works():
    meant = {
        "lr=0.1 epochs=2": {"lr": 0.1, "epochs": 2},
        "name='a b' sizes=[1, 2]  on=true": {"name": "a b", "sizes": [1, 2], "on": True},
        "p=1,q=2": {"p": 1, "q": 2},
        "floats=[.1,.2]": {"floats": [0.1, 0.2]},
        "words=['a','b']": {"words": ["a", "b"]},
        "unquoted=[a,b]": {"unquoted": ["a", "b"]},
        "tuple=(1, 2,)": {"tuple": [1, 2]},
        "dict={'a': [True, None], 1: 2}": {"dict": {"a": [True, None], "1": 2}},
        "high=inf": {"high": math.inf},
        "low=-Infinity": {"low": -math.inf},
        "count=10_000": {"count": 10_000},
        "flag=FALSE": {"flag": False},
    }
    said, config = config_of(*(f"--config={entry}" for entry in meant))
    assert config == dict(entry.split("=", 1) for entry in meant)

    advice = re.findall(r"^warning: .* is read as text: .*?(--config .*)", said, re.M)
    said_then, config = config_of(*shlex.split(" ".join(advice)))
    assert config == {key: value for entries in meant.values() for key, value in entries.items()}
    assert "warning" not in said_then

    as_text = re.findall("if text is meant, write (.*)", said)
    said_then, config = config_of(*shlex.split(" ".join(as_text)))
    assert config == dict(entry.split("=", 1) for entry in meant) and "warning" not in said_then


def test_a_config_without_a_spelling_is_warned_of_too():
    said, config = config_of("--config=a=nan", "--config=b=[1,inf]", "--config=c = 1")
    assert config == {"a": "nan", "b": "[1,inf]", "c ": 1}
    assert "NaN has no spelling" in said and "must be JSON" in said and "write --config c=1" in said


def test_commas_and_slips_beside_numbers_are_warned_of():
    values = ["0,1", "1,2,3", "0.1,", "=0.1", "[1,2"]
    said, _ = config_of(*(f"--config=k{n}={value}" for n, value in enumerate(values)))
    assert said.count("is read as text") == len(values)


def test_a_sites_flags_do_not_pass_for_a_runs():
    said, _ = config_of("--audit=audit.jsonl", "--name=a", "--send-tracebacks")
    assert said.count("does nothing here") == 3
    flags = ["run", "app.py", "--clients=1", "--rounds=1", "--secret-seed"]
    assert "give it to each `redpoll worker`" in command(*flags, status=1)


def test_ordinary_text_gets_no_warning():
    texts = ["adam", "two words", "/data/a b", "CN=a,O=b", "https://x.test/?a=1&b=2", "[::1]:80"]
    texts += ["f(a, b=1)", "x = 1", "none", "2024_05_01", "2024-05-01", "1.2.3", "it's", ""]
    entries = {f"k{n}": text for n, text in enumerate(texts)}
    flags = [f"--config={key}={text}" for key, text in entries.items()]
    said, config = config_of(*flags, '--config={"j": "a=1 b=2"}')
    assert config == entries | {"j": "a=1 b=2"} and "warning" not in said


def test_a_workers_entries_and_a_stored_value_are_warned_of(fleet):
    worker = fleet.worker("a", "--set=lr=0.1 epochs=2", "--log-format=json")
    warning = json.loads(worker.log.splitlines()[0])
    assert warning["level"] == "warning" and "--set lr=0.1 --set epochs=2" in warning["message"]

    put = ["store", "put", "store", "m", "k"]
    assert "you may mean --value=-1.0e999" in command(*put, "--value=-inf")
    assert Mapper("m", "store").get("k") == "-inf"
    assert command(*put, "--value=-1.0e999") == "" and Mapper("m", "store").get("k") == -math.inf
    assert "you may mean --value='[0.1,0.2]'" in command(*put, "--value=[.1,.2]", status=1)


def new_run(train=lambda model, ctx: (model, 1), evaluate=None, **settings):
    app = redpoll.App()
    app.train(train)
    if evaluate:
        app.evaluate(evaluate)
    return redpoll.Run(app, clients=1, model=np.zeros(1), runner=redpoll.LocalRunner(0), **settings)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("deadline", lambda time: new_run(deadline=time)),
        ("interval", lambda time: new_run(interval=time)),
        ("ttl", lambda time: Mapper("m", ttl=time).map(1)),
        ("ttl", lambda time: Mapper("m").map(1, ttl=time)),
        ("timeout", lambda time: Mapper("m").all_reduce(1, "sum", peers=1, timeout=time)),
    ],
)
def test_a_time_that_is_too_long_is_called_so(name, use):
    with pytest.raises(BadValue, match=f"{name} of 1e300 seconds is too long.*math.inf"):
        use(1e300)
    with pytest.raises(BadValue, match=f"{name} is too large"):
        use(10**400)
    for time in (math.inf, 1e19, 1e-300):
        use(time)


def test_the_longest_times_work_in_a_fleet(fleet):
    fleet.worker("a")
    with fleet.connect().request("a", timeout=1e19, lease_timeout=1e19) as worker:
        assert worker.get_function("echo", timeout=1e19)(1) == 1
        with pytest.raises(BadValue, match="timeout of 1e300 seconds is too long"):
            worker.get_function("echo", timeout=1e300)
        with pytest.raises(BadValue, match="min_repeat_ms of 1e300 is too long"):
            worker.time_evaluator("echo", redpoll.device.cpu(0), min_repeat_ms=1e300)


def test_a_flag_with_too_long_a_time():
    for flag in ("--deadline=1e300", "--interval=inf"):
        assert "too long" in command("run", "app.py", flag, status=2)
    assert "too long" in command("store", "put", "s", "m", "k", "--ttl=1e300", status=2)
    assert config_of("--deadline=1e19")[1] == {}


def test_a_client_without_samples_is_told_to_return_none():
    with pytest.raises(redpoll.RoundFailed, match=r"not 0: .*returns None"):
        next(new_run(lambda model, ctx: redpoll.Update(model, 0), retries=0).rounds(1))
    played = next(new_run(evaluate=lambda model, ctx: redpoll.Score(0)).rounds(1))
    assert "returns None" in str(played.failures)
    with pytest.raises(redpoll.BadUpdate, match="leave out a client without samples"):
        redpoll.aggregate([(np.ones(1), 0)])


def test_a_subclass_of_a_strategy_is_pointed_to_register():
    class Nameless(strategies.Strategy):
        def aggregate(self, updates): ...

    class WithInit(Nameless):
        def __init__(self): ...

    class AsInFlower(strategies.FedAvg):
        def aggregate_fit(self, results): ...

    @dataclass(frozen=True)
    class Slow(strategies.FedAvgM):
        lr: float = 0.5

    updates = [(np.ones(1), 1)]
    for kind in (Nameless, WithInit, strategies.Strategy):
        with pytest.raises(TypeError, match=r"is no strategy.*strategies.register"):
            redpoll.aggregate(updates, strategy=kind())
    with pytest.warns(RuntimeWarning, match="never calls aggregate_fit of AsInFlower"):
        redpoll.aggregate(updates, strategy=AsInFlower())
    assert str(Slow()) == "fedavgm:lr=0.5,momentum=0.9"


@pytest.mark.parametrize(
    "row",
    ["a.npy,1.200E+03", "a.npy,1.200000000000000000e+03", "a.npy;1,2E+03", "a.npy;1.2E3"],
)
def test_samples_in_scientific_notation(row):
    np.save("a.npy", np.ones(1)), write("list.csv", row)
    assert "2,200 samples" in command("aggregate", "a.npy:1e3", "--from=list.csv", "-o=out.npy")


@pytest.mark.parametrize("count", ["1.2345E+03", "1E-03", "-1E+03", "1E+16", "1E+99", "E3", "0E0"])
def test_scientific_notation_of_what_is_no_count(count):
    np.save("a.npy", np.ones(1)), write("list.csv", f"path,samples\na.npy,{count}")
    said = command("aggregate", "--from=list.csv", "-o=out.npy", status=1)
    assert "line 2: samples must be a positive integer" in said
