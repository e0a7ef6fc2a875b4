"""Nothing torn, nothing lost: a reader gets a whole value or a clear error."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import python, started, wait_until, write
from redpoll import Mapper, StoreError
from servers import Cluster, Directory, Proxy, Server

LARGE = np.arange(1_000_000)

WRITER = """
    import itertools, sys
    import numpy as np, redpoll

    mapper = redpoll.Mapper("m", sys.argv[1])
    for number in itertools.count():
        mapper.map(np.full(int(sys.argv[3]), number), sys.argv[2])
"""


def writer(url, key, length):
    return started([sys.executable, write("writer.py", WRITER), url, key, str(length)])


@pytest.mark.slow
def test_writers_are_killed_in_the_middle_of_a_value(store):
    url = store.url + ("" if isinstance(store, Directory) else "?timeout=1")
    mapper = Mapper("m", url)
    mapper.map(LARGE, "a")
    _, size = store.footprint()
    for _ in range(3):
        before = store.footprint()[1]
        with writer(url, "a", 100_000_000):
            wait_until(lambda before=before: store.footprint()[1] > before + 5e6)
        assert np.array_equal(mapper.get("a"), LARGE)
    assert store.footprint()[1] > size + 4e6
    for draft in Path("store").glob("*/*/drafts/*"):
        os.utime(draft, (0, time.time() - 601))
    wait_until(lambda: mapper.map(1, "b") or store.footprint()[1] < size + 10_000)
    assert np.array_equal(mapper.get("a"), LARGE)


@pytest.mark.parametrize("length", [100, 50_000, 1_000_000])
@pytest.mark.slow
def test_readers_race_overwrites(store, length):
    mapper, seen = Mapper("m", store.url), set()
    with (
        writer(store.url, "a", length),
        writer(store.url, "a", length),
        writer(store.url, "b", length),
    ):
        wait_until(lambda: mapper.keys() == ["a", "b"])
        while len(seen) < 20:
            gathered = mapper.all_gather()
            assert list(gathered) == ["a", "b"]
            for value in [*gathered.values(), mapper.reduce()]:
                assert value.shape == (length,) and value.min() == value.max()
            seen.add(gathered["b"][0])
    mapper.clear()
    if isinstance(store, Directory):
        assert store.footprint() == (0, 0)


def test_a_slow_reader_keeps_the_value_that_it_began(server):
    direct = Mapper("m", server.url)
    direct.map(LARGE, "a")
    pieces = iter(range(10**6))
    with Proxy(server, lambda _: direct.map(0, "a") if next(pieces) == 5 else None) as proxy:
        assert np.array_equal(Mapper("m", proxy.url).get("a"), LARGE)
    assert direct.get("a") == 0 and server.chunks() == []


def test_a_killed_readers_pins_run_out(server):
    mapper, is_reading = Mapper("m", server.url), threading.Event()
    mapper.map(LARGE, "a")
    with Proxy(server, lambda piece: len(piece) > 9999 and (is_reading.set() or 1)) as proxy:
        code = f"import redpoll; redpoll.Mapper('m', '{proxy.url}?timeout=1').get('a')"
        with started([sys.executable, "-c", code]):
            assert is_reading.wait(60)
    mapper.clear()
    wait_until(lambda: mapper.refresh() == [] and server.footprint() == (0, 0))


@pytest.mark.slow
def test_replies_that_stall_or_meet_signals_arrive_whole(server):
    Mapper("m", server.url).map(LARGE[:100_000], "a")
    with Proxy(server, lambda _: 0.12) as proxy:
        python(f"""
            import signal, numpy, redpoll
            mapper = redpoll.Mapper("m", {proxy.url!r})
            assert (mapper.get("a") == numpy.arange(100_000)).all()
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
            assert (mapper.get("a") == numpy.arange(100_000)).all()
            # These need new connections.
            assert redpoll.Mapper("m", "{proxy.url}/1").keys() == []
            signal.setitimer(signal.ITIMER_REAL, 0)
        """)


def test_redis_goes_down_and_comes_back():
    with Server("--appendonly", "yes", "--appendfsync", "always") as server:
        mapper = Mapper("m", server.url, "a")
        mapper.map(LARGE)
        server.kill()
        server.start()
        assert np.array_equal(mapper.get(), LARGE)
        server.kill()
        for call in (mapper.get, mapper.all_gather, mapper.reduce, lambda: mapper.map(LARGE)):
            with pytest.raises(StoreError, match=f"127.0.0.1:{server.port} can't be reached"):
                call()
        server.start()
        assert np.array_equal(mapper.reduce(), LARGE)


def test_redis_forgets_all_in_the_middle_of_a_value(server):
    once = [server.flush]
    with Proxy(server, lambda _: once and len(server.chunks()) > 4 and once.pop()()) as proxy:
        Mapper("m", proxy.url).map(LARGE, "a")
    assert not once
    assert np.array_equal(Mapper("m", server.url).get("a"), LARGE) and len(server.chunks()) == 16


def test_redis_hangs(server):
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreError, match=r"does not answer in time \(timeout=0.3\)"):
        Mapper("m", f"{server.url}?timeout=0.3").keys()
    code = f"import redpoll; m = redpoll.Mapper('m', '{server.url}?timeout=200'); print(); m.keys()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with started([sys.executable, "-uc", code], **pipes) as reader:
        reader.stdout.readline()
        time.sleep(0.2)
        reader.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in reader.communicate(timeout=30)[1]


def test_redis_is_full(server):
    mapper = Mapper("m", server.url)
    mapper.map(LARGE, "a")
    server.client.config_set("maxmemory", "20mb")
    with pytest.raises(StoreError, match="is full"):
        mapper.map(np.zeros(4_000_000), "a")
    assert len(server.chunks()) == 16
    server.client.config_set("maxmemory", "1mb")
    with pytest.raises(StoreError, match="is full"):
        mapper.map(1, "b")
    assert np.array_equal(Mapper("m", server.url, "key").reduce(), LARGE)
    mapper.clear()
    assert server.footprint() == (0, 0)


def test_redis_evicts():
    with Server("--maxmemory", "30mb", "--maxmemory-policy", "allkeys-random") as server:
        mapper, errors = Mapper("m", server.url), []
        for key in "abcdefgh":
            try:
                mapper.map(LARGE + ord(key), key)
                for name, value in mapper.all_gather().items():
                    assert np.array_equal(value, LARGE + ord(name))
            except StoreError as error:
                errors.append(str(error))
        assert any("evicted" in error for error in errors)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda redis, chunks: redis.delete(chunks[3]), "of b is damaged: chunk .* evicted"),
        (lambda redis, chunks: redis.setrange(chunks[3], 9, "?"), "fails its checksum"),
        (lambda redis, chunks: redis.set(chunks[3], redis.get(chunks[4])), "fails its checksum"),
        (lambda redis, _: redis.delete("redpoll:{map/m}:heads"), "has evicted the value of"),
        (lambda redis, _: redis.delete("redpoll:{map/m}:expiry"), "has evicted the value of"),
        (lambda redis, _: redis.hset("redpoll:{map/m}:heads", "b", "1 x"), "of b is damaged"),
        (lambda redis, _: redis.hset("redpoll:{map/m}:heads", "b", "2 x"), "version 2.*upgrade"),
    ],
)
def test_harm_in_redis_is_reported_and_can_be_mended(server, harm, words):
    mapper = Mapper("m", server.url)
    mapper.map(LARGE, "b")
    chunks = server.chunks()
    mapper.map(LARGE, "a")
    harm(server.client, chunks)
    for call in (lambda: mapper.get("b", default=0), mapper.all_gather, mapper.reduce):
        with pytest.raises(StoreError, match=words):
            call()
    for key in "ab":
        mapper.map(1, key)
    assert mapper.reduce() == 2


def test_every_harm_to_a_file_is_reported():
    mapper = Mapper("m", "store")
    mapper.map({"w": np.ones(2)}, "a")
    [path] = Path("store").rglob("*.value")
    whole = path.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 0x81]) + whole[n + 1 :] for n in range(len(whole))]
    for harmed in flipped + [whole[:n] for n in range(len(whole))]:
        path.write_bytes(harmed)
        with pytest.raises(StoreError, match=r"damaged|upgrade"):
            mapper.all_gather()
    assert mapper.remove("a") and mapper.keys() == []


def test_other_tools_files_are_no_values():
    mapper = Mapper("m", "store")
    mapper.map(1, "a")
    [path] = Path("store").rglob("*.value")
    path.with_stem(f"{path.stem} (conflicted copy)").write_bytes(path.read_bytes())
    for name in (".DS_Store", f"._{path.name}", ".nfs0001", "notes.txt"):
        path.with_name(name).write_text("x")
    assert mapper.reduce() == 1


def test_a_full_disk_leaves_the_old_value():
    Mapper("m", "store").map(1, "a")
    printed = python(
        "import numpy, redpoll; redpoll.Mapper('m', 'store').map(numpy.ones(10**6), 'a')",
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)),
    )
    assert "OSError" in printed and "cannot write" in printed
    assert Mapper("m", "store").get("a") == 1 and Directory(Path("store")).footprint()[0] == 1


def test_more_large_values_than_a_process_may_open():
    for key in range(40):
        Mapper("m").map(np.ones(140_000), str(key))
    python(
        "import redpoll; assert set(redpoll.Mapper('m').reduce()) == {40}",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)),
    )


def test_a_low_limit_on_strings():
    with Server("--proto-max-bulk-len", "1mb", "--client-query-buffer-limit", "1mb") as server:
        mapper = Mapper("m", server.url)
        mapper.map(LARGE)
        assert np.array_equal(mapper.get(), LARGE)


def test_chunks_spread_over_a_cluster_whose_slots_migrate():
    with Cluster() as cluster:
        mapper, value = Mapper("m", cluster.url), np.arange(4_000_000)
        mapper.map(value, "a")
        assert all(len(node.chunks()) > 3 for node in cluster.nodes)
        with cluster.migrating(cluster.nodes[0].chunks()[0]):
            assert np.array_equal(mapper.get("a"), value)
        assert np.array_equal(mapper.reduce(), value)

        # With half of the index on each of two nodes, a write has to wait.
        with cluster.migrating(b"redpoll:{map/m}:heads"):
            with pytest.raises(StoreError, match=r"not ready|redirecting"):
                Mapper("m", f"{cluster.url}?timeout=0.3").keys()
            thread = threading.Thread(target=mapper.map, args=(value + 1, "a"))
            thread.start()
            time.sleep(0.2)
        thread.join()
        assert np.array_equal(mapper.get("a"), value + 1)
        assert sum(len(node.chunks()) for node in cluster.nodes) == 62

        cluster.nodes[0].kill()
        with pytest.raises(StoreError, match="can't be reached"):
            mapper.get("a")


def test_a_replica_takes_over_from_a_silent_node():
    with Cluster() as cluster, Server("--cluster-enabled", "yes") as replica:
        silent = cluster.nodes[1]
        silent.client.config_set("repl-diskless-sync-delay", 0)
        cluster.ask(silent, "MEET", "127.0.0.1", replica.port)
        for node in (replica, *cluster.nodes):
            wait_until(lambda node=node: cluster.ask(node, "NODES").count(b" master ") == 3)
        cluster.ask(replica, "REPLICATE", cluster.ask(silent, "MYID"))
        mapper = Mapper("m", f"{cluster.url}?timeout=1")
        mapper.map(np.arange(4_000_000), "a")
        wait_until(lambda: replica.client.dbsize() == silent.client.dbsize())
        silent.process.send_signal(signal.SIGSTOP)
        cluster.ask(replica, "FAILOVER", "TAKEOVER")

        def is_whole():
            with contextlib.suppress(StoreError):
                return np.array_equal(mapper.get("a"), np.arange(4_000_000))

        wait_until(is_whole)


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 400 Bad Request\r\n\r\n",
        b"$2147483648\r\nx",
        b"*2147483647\r\n",
        b"*1\r\n" * 999,
        b":1\r\n",
        b"",
    ],
    ids=lambda answer: repr(answer[:12]),
)
def test_a_server_that_talks_nonsense(answer):
    import socketserver

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                while self.request.recv(9999) and answer:
                    self.request.sendall(answer)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as fake:
        fake.daemon_threads = True
        threading.Thread(target=fake.serve_forever, args=[0.01], daemon=True).start()
        for scheme in ("redis", "redis+cluster"):
            with pytest.raises(redpoll.StoreError):
                Mapper("m", f"{scheme}://127.0.0.1:{fake.server_address[1]}?timeout=0.2").keys()
        fake.shutdown()
