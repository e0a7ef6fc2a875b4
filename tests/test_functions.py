"""Runners that call functions, and the names of devices."""

import operator
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redpoll
from fleets import APP, Fleet
from helpers import wait_until, write
from redpoll import _loading, device


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")).start_manager() as fleet:
        fleet.worker("a", "--kind=board")
        fleet.worker("b", "--kind=board", "--device=cuda:1")
        yield fleet


@pytest.fixture(params=["local", "fleet"])
def runner(request, monkeypatch):
    if request.param == "fleet":
        return redpoll.FleetRunner(request.getfixturevalue("two_workers").admin)
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(".")
    return redpoll.LocalRunner(2, app=_loading.app(write("served.py", APP)))


def test_map_keeps_the_order_and_uses_all_workers(runner):
    assert isinstance(runner, redpoll.Runner)
    assert runner.map("echo", range(100)) == list(range(100)) and runner.map("echo", []) == []
    assert runner.map("arguments", "ab", [1, 2]) == [(("a", 1), {}), (("b", 2), {})]
    with ThreadPoolExecutor(2) as pool:
        pids = set(pool.map(lambda _: runner.function("pid")(), range(100)))
    assert len(pids - {os.getpid()}) == 2


def test_the_first_error_ends_the_other_calls(runner):
    with pytest.raises(redpoll.RemoteError) as raised:
        runner.map("sleep", [600, "no number", 600])
    assert raised.value.type == "TypeError"
    with pytest.raises(redpoll.Timeout):
        runner.map("sleep", [600], timeout=0.2)
    with pytest.raises(redpoll.WorkerCrashed):
        runner.function("crash")()
    with pytest.raises(redpoll.BadValue, match="nope"):
        runner.map("nope", [1])
    assert runner.map("echo", [1, 2]) == [1, 2]


def test_measure(runner):
    short, long = runner.measure("sleep", [0.001, 0.02], number=2, repeat=3)
    assert (len(short.results), short.min >= 0.001, long.min >= 0.02) == (3, True, True)


def test_a_task_graph_spans_the_fleet(two_workers):
    runner = redpoll.FleetRunner(two_workers.admin)
    graph = {name: (runner.function("device", on=name),) for name in "ab"}
    assert redpoll.graph.get({**graph, "both": (operator.add, "a", "b")}, "both") == "cpucuda:1"
    with pytest.raises(redpoll.Timeout, match="nobody"):
        runner.function("echo", on="nobody", request_timeout=0.1)(1)


def test_a_lost_workers_call_is_made_again(fleet):
    first = fleet.worker("a")
    with ThreadPoolExecutor(1) as pool:
        mapped = pool.submit(redpoll.FleetRunner(fleet.admin).map, "sleep", [2])
        wait_until(lambda: fleet.connect().summary()["leases"])
        time.sleep(0.2)
        first.kill()
        fleet.worker("b")
        assert mapped.result() == [None]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_local_runner_finds_the_app_and_follows_its_changes(workers):
    app, runner = redpoll.App(), redpoll.LocalRunner(workers)
    for factor in (2, 3):
        app.function(lambda x, factor=factor: factor * x, name="scaled")
        assert runner.map("scaled", [1]) == [factor]


def test_devices_have_dlpacks_codes():
    codes = dict(cpu=1, cuda=2, gpu=2, opencl=4, cl=4, vulkan=7, metal=8, mtl=8, vpi=9, rocm=10)
    codes |= dict(ext_dev=12, webgpu=15, hexagon=16)
    assert {name: getattr(device, name)(3).__dlpack_device__() for name in codes} == {
        name: (code, 3) for name, code in codes.items()
    }
    assert device("gpu:1") == device.device("cuda", 1) == device.cuda(1) != device.cuda()
    assert str(device("mtl")) == "metal:0"
    for wrong in ["tpu", "cuda:-1", "cuda:x", ""]:
        with pytest.raises(redpoll.BadValue):
            device(wrong)
