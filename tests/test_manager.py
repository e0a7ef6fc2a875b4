"""The queue, and what happens when processes and lines fail."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import redpoll
from fleets import Relay
from helpers import command, is_alive, started, wait_until, write


def test_requests_go_by_priority_and_then_age(fleet):
    fleet.worker("pi", "--kind=board")
    manager, served = fleet.connect(), []

    def use(label, key, priority):
        with manager.request(key, priority, timeout=60):
            served.append(label)

    with ThreadPoolExecutor(4) as pool, manager.request("pi"):
        requests = [("c", "board", 1), ("a", "pi", 5), ("d", "pi", 1), ("b", None, 5)]
        for count, request in enumerate(requests, 1):
            pool.submit(use, *request)
            wait_until(lambda count=count: len(manager.summary()["waiting"]) == count)
        shown = command("status", fleet.admin)
        assert "1 worker, 1 leased; 4 requests waiting" in shown
        assert "the one worker with the kind or name pi is leased, and 1 request is ahead" in shown
        summary = json.loads(command("status", fleet.admin, "--json"))
        assert [request["priority"] for request in summary["waiting"]] == [5, 5, 1, 1]
        assert str(os.getpid()) in summary["leases"][0]["user"]
    assert served == list("abcd")


def test_both_timeouts(fleet):
    fleet.worker("pi")
    manager = fleet.connect()
    with pytest.raises(redpoll.Timeout, match="no worker with the kind or name gpu is connected"):
        manager.request("gpu", timeout=0.1)
    with manager.request("pi", lease_timeout=1) as worker:
        with pytest.raises(redpoll.Timeout, match="lease on pi has run out"):
            worker.get_function("sleep")(600)
        with manager.request("pi", timeout=30) as again:
            assert again.get_function("echo")(1) == 1


@pytest.mark.parametrize("name", ["a:b/../c *{é}", "..", "-x\x1b[31m\n"])
def test_any_name_works(fleet, name):
    fleet.worker(name, f"--kind={name}2")
    assert [fleet.connect().request(key).name for key in (name, name + "2")] == [name, name]
    assert "\x1b" not in command("status", fleet.admin) + fleet.manager.log
    fleet.manager.kill().start().says("has joined")


def test_request_and_run_goes_on_with_another_worker(fleet):
    workers, tried = {name: fleet.worker(name, "--kind=board") for name in "ab"}, []

    def work(worker):
        tried.append(worker.name)
        if len(tried) == 1:
            workers[worker.name].kill()
        return worker.get_function("echo")(worker.name)

    assert fleet.connect().request_and_run("board", work) == "b"
    assert tried == ["a", "b"]
    with pytest.raises(redpoll.RemoteError):
        fleet.connect().request_and_run("board", lambda worker: worker.get_function("fail")())
    tried.clear()
    with pytest.raises(redpoll.WorkerLost, match="worker b is lost"):
        fleet.connect().request_and_run("board", work, retries=0)
    assert fleet.connect().summary()["offline"] == ["a", "b"]


def test_a_dead_users_worker_is_free_again(fleet):
    fleet.worker("pi")
    script = f"""
        import os, redpoll
        worker = redpoll.connect_manager({str(fleet.admin)!r}).request("pi")
        worker.get_function("hang")(os.path.abspath("pids"))
    """
    with started([sys.executable, write("user.py", script)]):
        wait_until(Path("pids").exists)
    with fleet.connect().request("pi", timeout=10) as worker:
        assert worker.get_function("echo")(1) == 1
    assert not any(map(is_alive, Path("pids").read_text().split()))


def test_a_restarted_manager_is_the_same_manager(fleet):
    command("token", "issue", fleet.admin, "own", "--out", "own.url")
    fleet.worker("pi", url="own.url")
    urls, manager = [fleet.join.read_text(), fleet.admin.read_text()], fleet.connect()
    worker = manager.request("pi")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(manager.request, "pi", timeout=60)
        wait_until(lambda: manager.summary()["waiting"])
        fleet.manager.kill()
        with pytest.raises(redpoll.WorkerLost):
            worker.listdir()
        with pytest.raises(redpoll.CannotConnect, match=str(fleet.port)):
            fleet.connect()
        fleet.manager.start()
        assert waiting.result().get_function("echo")(1) == 1
    assert urls == [fleet.join.read_text(), fleet.admin.read_text()]
    assert "another manager" in command("manager", "--dir=manager", status=1)


def test_a_worker_waits_for_its_manager(fleet):
    fleet.manager.kill()
    worker = fleet.worker("pi", waits=False)
    worker.says("trying again")
    fleet.manager.start()
    worker.says("has joined")


@pytest.mark.slow
def test_a_device_that_vanishes_is_dropped_and_comes_back(fleet):
    with Relay(fleet.port) as line:
        fleet.worker("pi", "--via", line.address)
        line.flowing.clear()
        start = time.monotonic()
        with pytest.raises(redpoll.Timeout):
            fleet.connect().request("pi", timeout=0.5)
        wait_until(lambda: "has left" in fleet.manager.log, 30 - (time.monotonic() - start))
        assert fleet.names() == []
        line.flowing.set()
        assert fleet.connect().request("pi", timeout=60).get_function("echo")(1) == 1


def test_ctrl_c_stops_each_command_and_its_children(fleet):
    worker = fleet.worker("pi")
    child = fleet.connect().request("pi").get_function("pid")()
    proxy = fleet.start("proxy", "--listen=127.0.0.1:0", f"--to=127.0.0.1:{fleet.port}")
    proxy.says("listening")
    for process in (worker, proxy, fleet.manager):
        process.popen.send_signal(signal.SIGINT)
        assert "Traceback" not in process.ends(130)
    assert not is_alive(child)


def test_a_workers_limit_on_uploads(fleet):
    fleet.worker("pi", "--max-upload=1M")
    with fleet.connect().request("pi") as worker:
        worker.upload(bytes(600_000), "a")
        worker.upload(bytes(600_000), "a")
        with pytest.raises(redpoll.BadValue, match="max-upload"):
            worker.upload(bytes(600_000), "b")
        with pytest.raises(redpoll.BadValue, match="max-upload"):
            worker.get_function("echo")(bytes(50_000_000))
        worker.remove("a")
        worker.upload(bytes(600_000), "b")
        with pytest.raises(redpoll.AccessDenied, match="--allow-code"):
            worker.load_module("b")
