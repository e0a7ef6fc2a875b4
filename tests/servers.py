"""Real stores for tests and benchmarks, on loopback."""

import contextlib
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import redis
from helpers import wait_until
from redis.backoff import NoBackoff
from redis.retry import Retry


def free_port():
    """One that no outgoing connection takes meanwhile, and whose cluster bus is free too."""
    while True:
        port = random.SystemRandom().randrange(11_000, 21_000)
        with contextlib.suppress(OSError):
            for wanted in (port, port + 10_000):
                socket.create_server(("127.0.0.1", wanted)).close()
            return port


def program():
    folders = (None, Path(sys.executable).parent)
    found = [shutil.which(f"{x}-server", path=at) for at in folders for x in ("redis", "valkey")]
    assert any(found), "install redis-server or valkey-server; `make servers` tries to"
    return next(filter(None, found))


class Directory:
    def __init__(self, path):
        self.path, self.url = path, str(path)

    def footprint(self):
        """How many files or keys it has, and their bytes."""
        sizes = []
        for file in self.path.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                sizes += [file.stat().st_size] if file.is_file() and file.name != "lock" else []
        return len(sizes), sum(sizes)


class Server(contextlib.AbstractContextManager):
    def __init__(self, *options, password=None):
        self.folder = tempfile.TemporaryDirectory()
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.options = [*map(str, options), *(["--requirepass", password] if password else [])]
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 1)
        )
        self.start()

    def start(self):
        command = [program(), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            command + self.options, cwd=self.folder.name, stdout=subprocess.DEVNULL
        )
        wait_until(self.answers)

    def answers(self):
        assert self.process.poll() is None, "the server has ended"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def flush(self):
        self.client.flushall()

    def chunks(self):
        return sorted(self.client.keys("*:chunk:*"))

    def footprint(self):
        keys = self.client.keys()
        return len(keys), sum(self.client.memory_usage(key) or 0 for key in keys)

    def __exit__(self, *_):
        self.client.close()
        self.kill()
        self.folder.cleanup()


class Cluster(contextlib.ExitStack):
    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.nodes = []
            for first, last in [(0, 5460), (5461, 10922), (10923, 16383)]:
                node = stack.enter_context(Server("--cluster-enabled", "yes"))
                self.ask(node, "ADDSLOTS", *range(first, last + 1))
                for other in self.nodes:
                    self.ask(other, "MEET", "127.0.0.1", node.port)
                self.nodes.append(node)
            wait_until(lambda: all(b"cluster_state:ok" in self.ask(n, "INFO") for n in self.nodes))
            self.push(stack.pop_all())
        self.url = f"redis+cluster://127.0.0.1:{self.nodes[0].port}"
        return self

    @staticmethod
    def ask(node, *words):
        return node.client.execute_command("CLUSTER", *words)

    def flush(self):
        for node in self.nodes:
            node.flush()

    def footprint(self):
        return tuple(map(sum, zip(*(node.footprint() for node in self.nodes), strict=True)))

    @contextlib.contextmanager
    def migrating(self, key):
        """Moves `key` to the next node, and hands over its slot only after the block."""
        place = next(n for n, node in enumerate(self.nodes) if node.client.keys(key))
        source, target = self.nodes[place], self.nodes[(place + 1) % 3]
        slot = self.ask(source, "KEYSLOT", key)
        self.ask(target, "SETSLOT", slot, "IMPORTING", self.ask(source, "MYID"))
        self.ask(source, "SETSLOT", slot, "MIGRATING", self.ask(target, "MYID"))
        source.client.migrate("127.0.0.1", target.port, key, 0, 5000)
        try:
            yield
        finally:
            while rest := self.ask(source, "GETKEYSINSLOT", slot, 100):
                source.client.migrate("127.0.0.1", target.port, rest, 0, 5000)
            for node in (target, source, self.nodes[(place + 2) % 3]):
                self.ask(node, "SETSLOT", slot, "NODE", self.ask(target, "MYID"))


class Proxy(contextlib.AbstractContextManager):
    """Stands before a server. It counts round trips, and `on_reply` sees each piece of a reply."""

    def __init__(self, server, on_reply=lambda piece: None):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self.listener.getsockname()[1]}"
        self.target, self.on_reply = ("127.0.0.1", server.port), on_reply
        self.trips, self.is_asking, self.sockets = 0, False, [self.listener]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection(self.target)
                self.sockets += ends
                for way in [(*ends, True), (*reversed(ends), False)]:
                    threading.Thread(target=self.carry, args=way, daemon=True).start()

    def carry(self, source, sink, is_asking):
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 16):
                self.trips += is_asking and not self.is_asking
                self.is_asking = is_asking
                if not is_asking:
                    time.sleep(self.on_reply(piece) or 0)
                sink.sendall(piece)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        for end in self.sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
