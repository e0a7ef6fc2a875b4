"""The Mapper on a local Redis, beside pickle with zlib, as Scarlet does it, and raw bytes.

Both peers are written here from a description of their steps; neither is Scarlet's own code.
"""

import pickle
import socket
import statistics
import sys
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import redpoll
from measure import at_least, at_most, figure, finish, heading, medians, peak_and_seconds, seconds

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from servers import Proxy, Server

COUNT, LEN = 8, 11_699_200
SCARLET, RAW = "pickle + zlib 9", "raw bytes, redis-py"
CODECS: dict[str, tuple[Callable[[Any], bytes], Callable[[bytes], Any]]] = {
    SCARLET: (
        lambda value: zlib.compress(pickle.dumps(value, -1), 9),
        lambda stored: pickle.loads(zlib.decompress(stored)),
    ),
    RAW: (lambda value: value.tobytes(), lambda stored: np.frombuffer(stored, np.float32)),
}


def bare_read(server: Server, keys: list[bytes], size: int) -> None:
    """Has Redis send `keys`, of `size` bytes together, and drops what comes."""
    buffer = bytearray(1 << 20)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        for start in range(0, len(keys), 8):
            batch = keys[start : start + 8]
            connection.sendall(b"".join(b"GET %b\r\n" % key for key in batch) + b"PING\r\n")
            tail = b""
            while tail != b"+PONG\r\n":
                count = connection.recv_into(buffer)
                size, tail = size - count, (tail + buffer[max(count - 7, 0) : count])[-7:]
    assert size < 0


def speed(server: Server, values: list[Any], folder: str) -> None:
    client = server.client
    mappers = {"Redpoll": redpoll.Mapper("m", server.url), "directory": redpoll.Mapper("m", folder)}

    def peer_map(name: str, value: Any, key: str) -> None:
        client.hset(f"{name}:{key}", "content", CODECS[name][0](value))

    def peer_reduce(name: str) -> Any:
        return sum(CODECS[name][1](client.hget(key, "content")) for key in client.keys(f"{name}:*"))

    maps = {name: partial(peer_map, name) for name in CODECS}
    maps |= {name: mapper.map for name, mapper in mappers.items()}
    turns = [
        {name: seconds(partial(work, value, str(key))) for name, work in maps.items()}
        for key, value in enumerate(values)
    ]
    report("map", {name: statistics.median(turn[name] for turn in turns) for name in maps}, 20)

    exact = sum(value.astype(np.float64) for value in values).astype(np.float32)
    assert all(np.array_equal(mapper.reduce("sum"), exact) for mapper in mappers.values())
    reduces = {name: partial(peer_reduce, name) for name in CODECS}
    reduces |= {name: partial(mapper.reduce, "sum") for name, mapper in mappers.items()}
    reduces["bare read from Redis"] = partial(bare_read, server, server.chunks(), COUNT * LEN * 4)
    report(f"reduce of {COUNT}", medians(reduces, 5), 10)


def report(what: str, times: dict[str, float], target: float) -> None:
    heading(f"Mapper, 47 MB values on a local Redis: {what}")
    for name, time in times.items():
        figure("Redpoll, on a directory" if name == "directory" else name, time * 1e3, "ms")
    at_least(f"{what}, over {SCARLET}", times[SCARLET] / times["Redpoll"], "x", target)
    at_least(f"{what}, over raw bytes", times[RAW] / times["Redpoll"], "x", 1)


def small_values(server: Server) -> None:
    heading("Mapper, 1,000 small values on a local Redis")
    mapper = redpoll.Mapper("small", server.url)
    value = np.arange(100, dtype=np.float32)
    time = seconds(lambda: [mapper.map(value, f"device-{n}") for n in range(1000)])
    figure("a map", time * 1e3, "µs")
    figure("all_gather", medians({"all": mapper.all_gather}, 5)["all"] * 1e3, "ms")
    with Proxy(server) as proxy:
        assert len(redpoll.Mapper("small", proxy.url).all_gather()) == 1000
        at_most("round trips", proxy.trips, "", 5)


def memory(server: Server, value: Any) -> None:
    heading("Mapper, peak RSS of a process that reduces 47 MB values")
    mapper = redpoll.Mapper("many", server.url)
    code = f"import redpoll; redpoll.Mapper('many', {server.url!r}).reduce('mean')"
    for key in range(64):
        mapper.map(value, str(key))
        if key + 1 in (8, 64):
            peak, _ = peak_and_seconds([sys.executable, "-c", code])
            at_most(f"{key + 1} keys", peak, "MiB", 2 * value.nbytes / 2**20 + 100)


if __name__ == "__main__":
    models = [np.random.default_rng(n).standard_normal(LEN, np.float32) for n in range(COUNT)]
    with Server() as local, tempfile.TemporaryDirectory() as temporary:
        speed(local, models, temporary)
        local.flush()
        small_values(local)
        memory(local, models[0])
    finish()
