"""Samples of stores, and of what devices say through them. Files are read as the docs describe."""

import gzip
import json
import shutil
import signal
import socket
import struct
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import redpoll
from helpers import REDPOLL, started, wait_until
from servers import Server

NAME = "é {a}:b/c"
VALUES = {"../large": bytes(range(251)) * 2100, "small": {"w": np.ones(2, np.float32), 1: None}}

APP = Path(__file__).with_name("app.py")


def parts(path):
    """The header without its checksum, and the one chunk without its."""
    whole = path.read_bytes()
    end = 48 + sum(struct.unpack_from("<HH", whole, 44))
    return bytearray(whole[:end]), whole[end + 4 : -4]


def content(path):
    return parts(path)[1]


def rewrite(path, header, chunk):
    checksums = zlib.crc32(header), zlib.crc32(header[4:20] + bytes(8) + chunk)
    first, second = (struct.pack("<I", checksum) for checksum in checksums)
    path.write_bytes(header + first + chunk + second)


def revive(store, at):
    """Makes the claims that the sample has look renewed at that time."""
    for path in store.rglob("*.value"):
        header, chunk = parts(path)
        if any(header[36:44]):
            struct.pack_into("<QQ", header, 28, int(at * 1000), int(at * 1000) + 600_000)
            rewrite(path, header, chunk)


def keep(store, copy):
    """Copies a live store, as that of another machine."""
    shutil.copytree(store, copy, ignore=shutil.ignore_patterns("drafts", "lock"))
    host = socket.gethostname().encode()
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    for path in copy.rglob("*.value"):
        header, chunk = parts(path)
        if boot in chunk:
            rewrite(path, header, chunk.replace(boot, b"0" * 36).replace(host, b"h" * len(host)))


def worker(store, folder):
    return [*REDPOLL, "worker", APP, "--name=a", "--store", store, "--dir", folder]


def publish(store):
    for key, value in VALUES.items():
        redpoll.Mapper(NAME, store).map(value, key)


def commands(client):
    """Those that make the same keys again."""
    for key in sorted(client.keys()):
        if client.type(key) == b"string":
            yield [b"SET", key, client.get(key)]
        elif client.type(key) == b"hash":
            yield from ([b"HSET", key, *pair] for pair in client.hgetall(key).items())
        else:
            scored = client.zrange(key, 0, -1, withscores=True)
            yield from ([b"ZADD", key, b"%d" % score, member] for member, score in scored)


def make(folder):
    publish(folder / "store")
    with Server() as server:
        publish(server.url)
        dump = [[word.decode("latin-1") for word in words] for words in commands(server.client)]
    (folder / "redis.json.gz").write_bytes(gzip.compress(json.dumps(dump).encode()))

    with tempfile.TemporaryDirectory() as store:
        a, b = (redpoll.Mapper("step", store, key) for key in "ab")
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda m, x: m.all_reduce([x], peers=2, step=0), (a, b), (1, 2)))
        with suppress(redpoll.Timeout):
            a.all_reduce([1], peers=2, step=1, timeout=0)
        keep(store, folder / "step")

    with tempfile.TemporaryDirectory() as work:
        store = Path(work, "store")
        flags = ["--clients=a", "--rounds=1", "--config=x=2", "--store", store, "--out", work]
        with started([*REDPOLL, "run", APP, *flags]) as run:
            wait_until(lambda: list(store.glob("*/train_calls-*/*.value")))
            run.send_signal(signal.SIGSTOP)
            with started(worker(store, Path(work, "a"))):
                wait_until(lambda: list(store.glob("*/train_replies-*/*.value")))
                keep(store, folder / "round")
