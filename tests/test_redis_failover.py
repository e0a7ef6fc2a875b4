"""A Redis that changes its role, or takes no writes or no clients for a while."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from clients import APP, began, held, is_as_simulated
from fleets import Fleet
from helpers import history, wait_until
from redpoll import Mapper, StoreError
from servers import Proxy, Server


def follow(replica, primary):
    replica.client.execute_command("REPLICAOF", "127.0.0.1", primary.port)
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")


class Pair(contextlib.ExitStack):
    """A primary and its replica, behind one address."""

    def __enter__(self):
        servers = (Server("--repl-diskless-sync-delay", 0) for _ in range(2))
        self.primary, self.replica = map(self.enter_context, servers)
        follow(self.replica, self.primary)
        self.address = self.enter_context(Proxy(self.primary))
        self.url = self.address.url
        return self

    def fail_over(self):
        """Open connections stay with the old primary, as they do when a name in DNS moves."""
        self.primary.client.set("last", 1)
        wait_until(lambda: self.replica.client.exists("last"))
        self.primary, self.replica = self.replica, self.primary
        self.primary.client.execute_command("REPLICAOF", "NO", "ONE")
        follow(self.replica, self.primary)
        self.address.target = ("127.0.0.1", self.primary.port)


@contextlib.contextmanager
def as_a_replica(server):
    with Server() as unused:
        server.client.config_set("masterauth", "so that it never syncs")
        server.client.execute_command("REPLICAOF", "127.0.0.1", unused.port)
        yield "is a replica"
        server.client.execute_command("REPLICAOF", "NO", "ONE")


@contextlib.contextmanager
def without_replicas(server):
    server.client.config_set("min-replicas-to-write", 1)
    yield "has too few replicas"
    server.client.config_set("min-replicas-to-write", 0)


@contextlib.contextmanager
def unable_to_save(server):
    Path(server.folder.name, "dump.rdb").mkdir()
    server.client.config_set("save", "3600 1")
    server.client.bgsave()
    wait_until(lambda: server.client.info("persistence")["rdb_last_bgsave_status"] == "err")
    yield "can't save to its disk"
    server.client.config_set("save", "")


@contextlib.contextmanager
def without_room_for_clients(server):
    server.client.config_set("maxclients", 1)
    server.client.client_kill_filter(_type="normal", skipme=True)
    yield "has too many clients"
    server.client.config_set("maxclients", 1000)


OUTAGES = [as_a_replica, without_replicas, unable_to_save, without_room_for_clients]


def refusals(server):
    errors = server.client.info("errorstats")
    counts = [error["count"] for name, error in errors.items() if "NOSCRIPT" not in name]
    return sum(counts) + server.client.info("stats")["rejected_connections"]


def test_a_mapper_follows_a_failover():
    with Pair() as pair:
        mapper = Mapper("m", pair.url, key="a")
        mapper.map(np.ones(300_000))
        pair.fail_over()
        mapper.map(np.arange(300_000))
        direct = Mapper("m", pair.primary.url)
        assert np.array_equal(direct.get("a"), np.arange(300_000))
        pair.replica.kill()
        assert mapper.all_reduce(3, "sum", peers=1) == 3


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize("value", [1, np.ones(300_000)], ids=["small", "large"])
@pytest.mark.slow
def test_a_mapper_waits_for_its_timeout_and_then_says_why(server, outage, value):
    hasty, patient = (Mapper("m", f"{server.url}?timeout={seconds}") for seconds in (1, 100))
    hasty.map(0, "a")
    with ThreadPoolExecutor(1) as thread:
        with outage(server) as cause:
            with pytest.raises(StoreError, match=cause):
                hasty.map(value, "a")
            before = refusals(server)
            waiting = thread.submit(patient.map, value, "a")
            wait_until(lambda: refusals(server) > before + 3)
            assert not waiting.done()
        waiting.result()
    assert np.array_equal(hasty.get("a"), value)


def test_a_replica_can_be_read_without_a_wait():
    with Pair() as pair:
        Mapper("m", pair.url).map(np.arange(300_000), "a")
        reader = Mapper("m", pair.replica.url)
        wait_until(lambda: reader.keys() == ["a"])
        assert np.array_equal(reader.get("a"), np.arange(300_000))
        assert refusals(pair.replica) < 20


def start(fleet, url, *flags):
    workers = [fleet.start("worker", "app.py", "--store", url, "--name", name) for name in "ab"]
    for worker in workers:
        worker.says("has joined")
    return fleet.start("run", "app.py", "--store", url, "--out=out", *flags), workers


def nobody_has_failed():
    return all((line["clients"], line["failures"]) == (["a", "b"], {}) for line in history("out"))


@pytest.mark.slow
def test_a_run_follows_a_failover():
    flags, hold = ["--clients=a,b", "--rounds=3", "--config=size=300000"], held("a-2")
    with Pair() as pair, Fleet(app=APP) as fleet:
        run, _ = start(fleet, pair.url, *flags)
        began("a-2"), pair.fail_over(), hold.unlink()
        run.ends(0)
    assert nobody_has_failed() and is_as_simulated(*flags)


@pytest.mark.slow
@pytest.mark.parametrize("outage", [without_replicas, without_room_for_clients])
def test_a_run_blames_nobody_for_an_outage_that_outlasts_the_claims(server, outage):
    flags, hold = ["--clients=a,b", "--rounds=3", "--quorum=0.5"], held("a-2")

    def claims():
        now, _ = server.client.time()
        return server.client.zcount("redpoll:{train/workers}:expiry", 1000 * (now - 2), "+inf")

    with Fleet(app=APP) as fleet:
        run, [_, idle] = start(fleet, server.url, *flags)
        began("a-2"), began("b-2")
        # With b's reply, the round has its quorum, and would go on without a worker that is gone.
        wait_until(lambda: server.client.hkeys("redpoll:{train/calls}:heads") == [b"a"])
        assert claims() == 2
        with outage(server) as cause:
            if outage is without_replicas:
                run.says(cause), idle.says(cause)
            hold.unlink()
            wait_until(lambda: claims() == 0)
        run.says(cause), run.ends(0)
    assert nobody_has_failed() and is_as_simulated(*flags)


def test_ctrl_c_ends_the_wait(server):
    with Fleet(app=APP) as fleet:
        url = f"{server.url}?timeout=1000"
        worker = fleet.start("worker", "app.py", "--store", url, "--name=a")
        worker.says("has joined")
        with without_replicas(server) as cause:
            worker.says(cause), worker.popen.send_signal(signal.SIGINT)
            worker.ends(130)
