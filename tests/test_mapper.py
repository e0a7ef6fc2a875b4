"""The Mapper on each kind of store."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import bits, every_dtype, f32, python, started, wait_until
from redpoll import Mapper


def test_values_come_back_as_they_went_in(store):
    plain = {"a": [None, True, 2**70, -0.0, "é", b"\0"], 7: (np.float16(2), ())}
    large = {**every_dtype(), "large": np.arange(700_001, dtype=np.int16)}
    writer, reader = Mapper("m", store.url, "b"), Mapper("m", store.url)
    writer.map(plain)
    writer.map(large, key="a")
    writer.map(None, key="é")
    gathered = reader.all_gather()
    assert list(gathered) == reader.keys() == reader.refresh() == ["a", "b", "é"]
    assert repr(gathered["b"]) == repr(writer.get()) == repr(plain)
    assert bits(gathered["a"]) == bits(reader.get("a")) == bits(large)
    assert gathered["a"]["large"].flags.writeable
    assert reader.get("é", default=1) is None and reader.get("x", default=1) == 1
    with pytest.raises(KeyError, match="'m' has no value for 'x'"):
        reader.get("x")
    assert Mapper("other", store.url).all_gather() == {}


def test_torch_tensors():
    import torch

    mapper = Mapper("m")
    for key in (1, 3):
        mapper.map({"w": torch.full((2, 3), key, dtype=torch.bfloat16).T}, str(key))
    mean = mapper.reduce("mean")["w"]
    assert mean.dtype == torch.bfloat16 and mean.tolist() == [[2, 2]] * 3


def test_reset_remove_and_clear(store):
    mapper = Mapper("m", store.url)
    for key in "abc":
        mapper.map(np.ones(300_000), key)
    assert mapper.remove("c") and not mapper.remove("c")
    assert mapper.reset_all(0) == ["a", "b"]
    assert mapper.all_gather() == {"a": 0, "b": 0}
    assert store.footprint()[1] < 10_000
    mapper.clear()
    assert store.footprint() == (0, 0)


def test_values_expire(store):
    mapper = Mapper("m", store.url, ttl=0.2)
    mapper.map(np.ones(300_000), "large")
    mapper.map(1, "small")
    mapper.map(2, "longer", ttl=3600)
    mapper.map(3, "forever", ttl=float("inf"))
    wait_until(lambda: mapper.refresh() == ["forever", "longer"])
    assert mapper.reduce() == 5
    mapper.refresh()
    assert store.footprint()[1] < 10_000


def test_the_default_store_and_a_file_that_holds_a_url(shared_server):
    Mapper("m").map(1, "a")
    assert Mapper("m", Path(".redpoll")).all_gather() == {"a": 1}
    assert Mapper("m", Path(".redpoll").absolute().as_uri()).all_gather() == {"a": 1}
    Path("store.url").write_text(f"\ufeff{shared_server.url}/5\r\n")
    Mapper("m", "store.url").map(2, "b")
    assert Mapper("m", f"{shared_server.url}/5").all_gather() == {"b": 2}
    assert Mapper("m", f"{shared_server.url}/5?prefix=other").all_gather() == {}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Mapper(""), ValueError, "name takes from 1"),
        (lambda: Mapper("m", "localhost:6379"), ValueError, "redis://HOST:PORT"),
        (lambda: Mapper("redis://127.0.0.1"), ValueError, "in the place of a Mapper's name"),
        (lambda: Mapper("m", 6379), TypeError, "a URL or a path"),
        (lambda: Mapper("m").map(1, "k" * 1025), ValueError, "1024 bytes"),
        (lambda: Mapper("m").map(1, key=7), TypeError, "key must be a string"),
        (lambda: Mapper("m").map(1, ttl=0), ValueError, "ttl must be above 0"),
        (lambda: Mapper("m", ttl=-1), ValueError, "ttl must be above 0"),
        (lambda: Mapper("m").map({"a": {1}}), TypeError, r'value\["a"\] is a set'),
        (lambda: Mapper("m").reduce("avg"), ValueError, "sum, mul, max, min, mean"),
        (lambda: Mapper("m").reduce(), ValueError, "no values"),
        (lambda: Mapper("m").all_reduce(1, peers=0), ValueError, "peers must be at least 1"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_default_keys_differ():
    assert len({Mapper("m").key for _ in range(100)}) == 100


@pytest.mark.slow
def test_a_key_is_one_live_devices(store):
    code = f"import redpoll; m = redpoll.Mapper('m', {store.url!r}, 'pi'); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started([sys.executable, "-c", code], **pipes) as device:
        device.stdout.readline()
        with pytest.raises(redpoll.KeyInUse, match=f"pi is in use by process {device.pid} on"):
            Mapper("m", store.url, "pi")
    with Mapper("m", store.url, "pi") as mapper:
        mapper.map(1)
    python(f"import redpoll; redpoll.Mapper('m', {store.url!r}, 'pi').map(2)")
    assert mapper.all_gather() == {"pi": 2}


def test_both_mappers_of_one_process_are_told():
    old = Mapper("m", key="a")
    with pytest.warns(UserWarning, match="in use by another Mapper in this process"):
        new = Mapper("m", key="a")
    new.map(1)
    with pytest.raises(redpoll.KeyInUse):
        old.map(2)
    assert new.get() == 1
    new.close()
    old.map(3)
    with pytest.raises(redpoll.KeyInUse):
        new.map(4)
    assert new.get() == 3


def test_forks_use_their_parents_mapper(store):
    python(f"""
        import os, sys, threading, warnings
        import numpy as np, redpoll

        warnings.simplefilter("ignore", DeprecationWarning)
        mapper = redpoll.Mapper("m", {store.url!r}, "parent")

        def work(key, number):
            for step in range(20):
                value = np.full(100_000 if step % 2 else 1, number + step)
                mapper.map(value, key)
                assert np.array_equal(mapper.get(key), value)

        work("parent", 0)
        thread = threading.Thread(target=work, args=("parent", 500))
        thread.start()
        children = []
        for number in range(4):
            if not (child := os.fork()):
                work(str(number), 100 * number)
                sys.exit()
            children.append(child)
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
        thread.join()
        assert mapper.reduce()[0] == 1100 + 5 * 19
        with warnings.catch_warnings(record=True) as caught:
            redpoll.Mapper("m", {store.url!r}, "parent")
        assert "in use" in str(caught[0].message), "a child's exit gave up the key"
    """)


def test_threads_share_a_mapper(store):
    mapper = Mapper("m", store.url)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: mapper.map(np.full(10_000, n), str(n)), range(64)))
    assert (mapper.reduce() == sum(range(64))).all()


def test_a_mapper_goes_to_a_spawned_process():
    mapper = Mapper("m", key="a")
    os.mkdir("elsewhere")
    with multiprocessing.get_context("spawn").Pool(1, os.chdir, ["elsewhere"]) as pool:
        pool.apply(mapper.map, [f32(1)])
    assert mapper.all_gather() == {"a": 1}


def test_errors_survive_pickling():
    for error in [redpoll.Timeout("late", ["a"]), redpoll.KeyInUse("taken", "a")]:
        copy = pickle.loads(pickle.dumps(error))
        assert (str(copy), vars(copy)) == (str(error), vars(error))


@pytest.mark.slow
def test_a_value_over_2_gib(store):
    mapper = Mapper("m", store.url)
    value = np.arange(2**28 + 1000)
    mapper.map(value)
    assert np.array_equal(mapper.get(), value)
    assert np.array_equal(mapper.reduce("max"), value)
    mapper.clear()
