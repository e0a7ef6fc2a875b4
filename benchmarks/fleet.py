"""Leases, calls and uploads beside TVM's, lines that are long or slow, and many idle workers."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import redpoll
from measure import at_least, at_most, chosen, figure, finish, heading, medians, seconds, unmeasured

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from fleets import Fleet, Relay
from helpers import rust_example, wait_until

APP = """
    import redpoll
    app = redpoll.App()
    app.function(lambda x: x + 1, name="addone")
"""
SIZE = 47_000_000


def median(work: Callable[[], object], runs: int) -> float:
    return statistics.median(seconds(work) for _ in range(runs))


def beside_tvm(fleet: Fleet, file: Path) -> None:
    from tvm import rpc
    from tvm.rpc.tracker import Tracker

    with contextlib.ExitStack() as stack:
        tracker = Tracker(host="127.0.0.1", port=19190, port_end=19290, silent=True)
        stack.callback(tracker.terminate)
        address = ("127.0.0.1", tracker.port)
        server = rpc.Server("127.0.0.1", 19300, 19400, key="board", tracker_addr=address)
        stack.callback(server.terminate)
        fleet.worker("pi", "--kind=board")
        url = fleet.listener("direct")
        time.sleep(2)
        theirs, ours = rpc.connect_tracker(*address), fleet.connect()

        heading("A lease and its release")
        tvm = median(lambda: theirs.request("board"), 8)
        own = median(lambda: ours.request("board").close(), 200)
        figure("TVM", tvm * 1e3, "ms")
        figure("Redpoll", own * 1e3, "ms")
        at_least("over TVM", tvm / own, "x", 20)

        sessions = {
            "TVM": theirs.request("board"),
            "Redpoll, direct": stack.enter_context(redpoll.connect_worker(url)),
            "Redpoll, through the manager": stack.enter_context(ours.request("board")),
        }
        heading("A call that adds one")
        functions = {
            name: session.get_function("rpc.test.addone" if name == "TVM" else "addone")
            for name, session in sessions.items()
        }
        assert [add(1) for add in functions.values()] == [2, 2, 2]
        turns = [
            {name: median(lambda add=add: add(1), 1000) for name, add in functions.items()}
            for _ in range(7)
        ]
        times = {name: statistics.median(turn[name] for turn in turns) for name in functions}
        for name, taken in times.items():
            figure(name, taken * 1e6, "µs")
        at_most("direct, as a multiple of TVM's", times["Redpoll, direct"] / times["TVM"], "x", 5)

        heading("An upload of 47 MB")
        times = medians({k: lambda s=s: s.upload(str(file)) for k, s in sessions.items()}, 5)
        for name, taken in times.items():
            figure(name, taken * 1e3, "ms")
        data, copies = file.read_bytes(), (file.with_suffix(f".{n}") for n in range(5))
        floor = median(lambda: next(copies).write_bytes(data), 5)
        figure("merely writing it to a new file", floor * 1e3, "ms")
        for name in list(times)[1:]:
            assert sessions[name].download(file.name) == data
            at_least(f"{name}, over TVM", times["TVM"] / times[name], "x", 20)


def long_lines(fleet: Fleet, file: Path) -> None:
    def carry(whose: str, worker: redpoll.WorkerSession) -> None:
        heading(f"47 MB through the manager, with 50 ms a round trip on the {whose} line")
        figure("a round trip", median(worker.listdir, 5) * 1e3, "ms")
        for way, work in [
            ("to the worker", lambda: worker.upload(file)),
            ("from the worker", lambda: worker.download(file.name)),
        ]:
            at_least(f"{way}, on the {whose} line", SIZE / 1e6 / median(work, 5), "MB/s", 100)
        assert worker.download(file.name) == file.read_bytes()

    with Relay(fleet.port, delay=0.025) as line:
        fleet.worker("near"), fleet.worker("far", "--via", line.address)
        with redpoll.connect_manager(fleet.admin, via=line.address).request("near") as worker:
            carry("user's", worker)
        with fleet.connect().request("far") as worker:
            carry("worker's", worker)


def slow_lines(fleet: Fleet, file: Path, workers: int = 32) -> None:
    heading(f"A manager that passes 47 MB to each of {workers} workers, on lines of 1 MB/s")

    def mebibytes(field: str) -> float:
        status = Path(f"/proc/{fleet.manager.popen.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024

    def send(name: int) -> None:
        with fleet.connect().request(str(name), timeout=60) as worker:
            worker.upload(file)

    if sys.platform != "linux":
        return unmeasured("its growth for each worker", "it needs Linux's /proc")
    with Relay(fleet.port, rate=1e6) as line, ThreadPoolExecutor(workers) as pool:
        for name in range(workers):
            fleet.worker(name, "--via", line.address, waits=False)
        wait_until(lambda: fleet.manager.log.count("has joined") >= workers, 300)
        before, start = mebibytes("VmRSS"), time.perf_counter()
        figure("its memory before", before, "MiB")
        try:
            list(pool.map(send, range(workers), timeout=300))
        except TimeoutError:
            # That ends the uploads, for which the pool would wait.
            fleet.manager.kill()
            raise
        figure("each line carried", SIZE / 1e6 / (time.perf_counter() - start), "MB/s")
        figure("its peak", peak := mebibytes("VmHWM"), "MiB")
        at_most("its growth for each worker", (peak - before) / workers, "MiB", 4)


def idle_workers(fleet: Fleet, processes: int = 10, each: int = 500) -> None:
    heading(f"A manager with {processes * each:,} idle workers")
    program = [rust_example("worker", "--release")]
    for number in range(processes):
        fleet.start(fleet.join, f"p{number}-", each, program=program)
    wait_until(lambda: fleet.manager.log.count("has joined") >= processes * each, 300)
    manager = psutil.Process(fleet.manager.popen.pid)
    time.sleep(5)
    at_most("its share of a core", manager.cpu_percent(30), "%", 10)
    at_most("its memory", manager.memory_info().rss / 2**20, "MiB", 500)
    assert "has left" not in fleet.manager.log


def main() -> None:
    parts = {
        "tvm": beside_tvm,
        "long": long_lines,
        "slow": slow_lines,
        "idle": lambda fleet, _: idle_workers(fleet),
    }
    for part in chosen(*parts):
        with tempfile.TemporaryDirectory() as folder, Fleet(folder, APP) as fleet:
            file = Path(folder, "weights")
            file.write_bytes(os.urandom(SIZE))
            parts[part](fleet.start_manager(), file)


if __name__ == "__main__":
    main()
    finish()
