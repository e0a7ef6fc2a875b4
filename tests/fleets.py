"""Real managers, workers and proxies for tests and benchmarks, on loopback."""

import contextlib
import math
import queue
import re
import socket
import subprocess
import threading
import time
from pathlib import Path

import redpoll
from helpers import REDPOLL, started, wait_until, write

APP = """
    import ctypes, os, subprocess, time
    from pathlib import Path
    import redpoll

    app = redpoll.App()
    app.function(lambda x: x, name="echo")
    app.function(lambda *args, **kwargs: (args, kwargs), name="arguments")
    app.function(lambda: os.getpid(), name="pid")
    app.function(lambda: redpoll.device.current(), name="device")
    app.function(lambda seconds: time.sleep(seconds), name="sleep")
    app.function(lambda name: Path(name).read_bytes(), name="read")
    app.function(lambda name, to: os.symlink(to, name), name="link")
    app.function(lambda: {}["a patient's name"], name="fail")
    app.function(lambda: ctypes.string_at(0), name="crash")
    app.function(lambda: object(), name="no_value")

    @app.function
    def hang(report):
        children = [subprocess.Popen(["sleep", "600"], start_new_session=new) for new in (0, 1)]
        Path(report + "~").write_text(" ".join(map(str, [os.getpid(), *(c.pid for c in children)])))
        os.rename(report + "~", report)
        time.sleep(600)
"""


class Process:
    """A command whose output goes to a file."""

    def __init__(self, stack, arguments, log, **options):
        self.stack, self.arguments, self.path, self.options = stack, arguments, log, options
        self.start()

    def start(self):
        with self.path.open("ab") as log:
            self.offset = log.tell()
            process = started(self.arguments, stdout=log, stderr=subprocess.STDOUT, **self.options)
            self.popen = self.stack.enter_context(process)
        return self

    @property
    def log(self):
        """Since its last start."""
        return self.path.read_bytes()[self.offset :].decode(errors="replace")

    def says(self, pattern, seconds=60):
        def has_said():
            is_alive = self.popen.poll() is None
            found = re.search(pattern, self.log)
            assert found or is_alive, self.log
            return found

        wait_until(has_said, seconds)
        return has_said()

    def ends(self, status, seconds=60):
        assert self.popen.wait(seconds) == status, self.log
        return self.log

    def kill(self):
        self.popen.kill()
        self.popen.wait()
        return self


class Fleet(contextlib.ExitStack):
    """Processes in one folder, which end with the block."""

    def __init__(self, folder=".", app=APP):
        super().__init__()
        self.folder, self.processes = Path(folder).absolute(), []
        self.join, self.admin = (self.folder / f"manager/{x}.url" for x in ("join", "admin"))
        self.certificate = self.folder / "manager/manager/certificate.pem"
        write(self.folder / "app.py", app)

    def start(self, *arguments, program=REDPOLL, **options):
        log = self.folder / f"{len(self.processes)}.log"
        arguments = [*program, *map(str, arguments)]
        self.processes.append(Process(self, arguments, log, cwd=self.folder, **options))
        return self.processes[-1]

    def start_manager(self, *flags, **options):
        flags = ["--dir", "manager", "--listen", "127.0.0.1:0", *flags]
        self.manager = self.start("manager", *flags, **options)
        self.port = int(self.manager.says(r"listening at 127.0.0.1:(\d+)")[1])
        return self

    def run(self, *flags, out="out", app="app.py", **options):
        """Starts a run with a manager of its own, which later workers join."""
        process = self.start("run", app, "--listen=127.0.0.1:0", "--out", out, *flags, **options)
        self.port = int(process.says(r"listening at 127.0.0.1:(\d+)")[1])
        self.join, self.admin = (self.folder / out / f"{x}.url" for x in ("join", "admin"))
        self.certificate = self.folder / out / "manager/certificate.pem"
        return process

    def worker(self, name, *flags, url=None, app="app.py", waits=True, **options):
        flags = ["--join", url or self.join, f"--name={name}", *flags]
        process = self.start("worker", app, *flags, **options)
        if waits:
            process.says("has joined")
        return process

    def listener(self, name, *flags):
        """Starts a worker that listens, and gives its URL's file."""
        flags = ["--listen", "127.0.0.1:0", "--name", name, "--dir", name, *flags]
        self.start("worker", "app.py", *flags).says("is listening")
        return self.folder / name / "admin.url"

    def connect(self):
        return redpoll.connect_manager(self.admin)

    def names(self):
        return [worker["name"] for worker in self.connect().summary()["workers"]]


def token_of(url_file):
    return re.search("//(.*)@", Path(url_file).read_text())[1]


def port_of(url_file):
    return int(re.search(r"@.*:(\d+)", Path(url_file).read_text())[1])


class Relay(contextlib.AbstractContextManager):
    """A line to a port, with `delay` seconds each way. It can be cut, and stalled.

    With `rate`, each connection carries so many bytes a second each way, and holds its sender back.
    `carried` has the bytes that have entered the line, towards the port and from it. Once a
    direction has passed its entry in `limits`, it stalls until the next cut.
    """

    def __init__(self, port, delay=0.0, records=False, rate=None):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.port, self.delay, self.rate, self.sockets = port, delay, rate, []
        self.carried, self.closed = {"up": 0, "down": 0}, threading.Event()
        self.limits = {}
        self.seen = bytearray() if records else None
        self.flowing = threading.Event()
        self.flowing.set()
        self.spawn(self.accept)

    @staticmethod
    def spawn(work, *arguments):
        threading.Thread(target=work, args=arguments, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", self.port))
                except OSError:
                    near.close()
                    continue
                for source, sink, way in [(near, far, "up"), (far, near, "down")]:
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    pieces = queue.SimpleQueue()
                    self.spawn(self.read, source, pieces, way)
                    self.spawn(self.write, sink, pieces)
                # Only now may a cut close them. Any earlier, the error would end this thread.
                self.sockets += [near, far]

    def read(self, source, pieces, way):
        free = 0
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 16 if self.rate else 1 << 20):
                pieces.put((time.monotonic() + self.delay, piece))
                self.carried[way] += len(piece)
                if self.seen is not None:
                    self.seen += piece
                while self.carried[way] > self.limits.get(way, math.inf):
                    time.sleep(0.005)
                if self.rate:
                    # Time that a sleep has overrun is made up for.
                    free = max(free, time.monotonic() - 0.005) + len(piece) / self.rate
                    time.sleep(max(0, free - time.monotonic()))
        pieces.put(None)

    def write(self, sink, pieces):
        with contextlib.suppress(OSError):
            for due, piece in iter(pieces.get, None):
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                self.flowing.wait()
                sink.sendall(piece)
        self.flowing.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        sockets, self.sockets = self.sockets, []
        for end in sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
        self.limits = {}

    def wait_for_limit(self):
        wait_until(lambda: any(self.carried[way] > most for way, most in self.limits.items()))

    def cut_every(self, seconds):
        def keep_cutting():
            while not self.closed.wait(seconds):
                self.cut()

        self.spawn(keep_cutting)

    def __exit__(self, *_):
        self.closed.set()
        self.sockets.append(self.listener)
        self.cut()
        self.flowing.set()
