"""Logins, TLS and round trips."""

import traceback

import numpy as np
import pytest
import redpoll
import trustme
from helpers import command, wait_until, write
from redpoll import Mapper, StoreError
from servers import Proxy, Server, free_port

SECRET = "s3cr@t/:#?"


def test_passwords_users_and_databases():
    with Server(password=SECRET) as server:
        at = f"127.0.0.1:{server.port}"
        Mapper("m", f"redis://:{SECRET}@{at}/2").map(np.ones(10_000), "a")
        assert Mapper("m", f"valkey://default:s3cr%40t%2F%3A%23%3F@{at}/2").keys() == ["a"]
        assert Mapper("m", f"redis://:{SECRET}@{at}").keys() == []
        with pytest.raises(StoreError, match="needs a password"):
            Mapper("m", server.url).keys()
        with pytest.raises(StoreError, match="needs a password"):
            Mapper("m", server.url).map(np.ones(10**6))
        with pytest.raises(StoreError, match="refuses the user or the password"):
            Mapper("m", f"redis://:wrong@{at}").keys()
        with pytest.raises(StoreError, match="out of range"):
            Mapper("m", f"redis://:{SECRET}@{at}/99").keys()

        setuser = ["ACL", "SETUSER", "ann", "on", ">pw", "~redpoll:*"]
        server.client.execute_command(*setuser, "+@read", "+@scripting", "+time", "+select")
        ann = Mapper("m", f"redis://ann:pw@{at}/2")
        assert ann.reduce().sum() == 10_000
        with pytest.raises(StoreError, match="refuses"):
            ann.map(1)
        server.client.execute_command(*setuser, "+@write")
        ann.map(np.ones(10_000))
        assert ann.reduce().sum() == 20_000


@pytest.mark.slow
def test_a_password_is_never_shown():
    write("app.py", "import redpoll\napp = redpoll.App()\napp.init(lambda c: [])\napp.train(print)")
    with Server(password="other") as guarded, Server("--rename-command", "AUTH", "") as old:
        urls = [
            f"redis://ann:{SECRET}@127.0.0.1:{p}" for p in (guarded.port, old.port, free_port())
        ]
        urls += [urls[0].replace("redis", x, 1) for x in ("redis+cluster", "reddis")]
        for url in [*urls, urls[0] + "?x=1", urls[0].replace("//", "/")]:
            with pytest.raises(redpoll.Error) as refused:
                Mapper("m", url).keys()
            shown = "".join(traceback.format_exception(refused.value))
            shown += command("store", "ls", url, status=1)
            shown += command("worker", "app.py", "--store", url, status=1)
            shown += command("run", "app.py", "--clients=1", "--rounds=1", "--store", url, status=1)
            assert "s3cr" not in shown
    shown = repr(Mapper("m", urls[0])) + repr(redpoll.StoreRunner(urls[0]))
    shown += command("worker", "app.py", urls[0], "--store=store", status=1)
    shown += command("store", urls[0], status=2)
    assert "s3cr" not in shown and shown.count("127.0.0.1") == 3


def test_tls_with_certificates_on_both_sides(tmp_path):
    ca, port = trustme.CA(), free_port()
    ca.cert_pem.write_to_path("ca.pem")
    trustme.CA().cert_pem.write_to_path("other.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("own.pem")
    files = {"cert": "own.pem", "key": "own.pem", "ca-cert": "ca.pem"}
    options = [x for kind, name in files.items() for x in (f"--tls-{kind}-file", tmp_path / name)]
    with Server("--tls-port", port, *options) as server:
        url, own = f"rediss://127.0.0.1:{port}", "cert=own.pem&key=own.pem"
        mapper = Mapper("m", f"{url}?ca=ca.pem&{own}")
        mapper.map(np.arange(10**6))
        assert np.array_equal(mapper.reduce(), np.arange(10**6))
        for query in (own, f"ca=other.pem&{own}", "ca=ca.pem"):
            with pytest.raises(StoreError, match=r"(?i)certificate|reset|pipe"):
                Mapper("m", f"{url}?{query}").keys()
        with pytest.raises(FileNotFoundError, match=r"none.pem"):
            Mapper("m", f"{url}?ca=none.pem").keys()
        server.client.config_set("tls-auth-clients", "no")
        assert len(Mapper("m", f"{url}?ca=ca.pem").keys()) == 1


def test_the_wrong_scheme_for_a_cluster_or_a_server(cluster, shared_server):
    with pytest.raises(StoreError, match=r"starts with redis\+cluster://"):
        Mapper("m", cluster.nodes[0].url).map(np.ones(10**7))
    with pytest.raises(StoreError, match="cluster support disabled"):
        Mapper("m", shared_server.url.replace("redis", "redis+cluster")).keys()
    dead_first = cluster.url.replace("//", f"//127.0.0.1:{free_port()},")
    assert Mapper("empty", dead_first).keys() == []


def test_a_thousand_small_values_take_a_few_round_trips(server):
    writer = Mapper("m", server.url)
    for n in range(1000):
        writer.map(np.full(100, n), str(n))
    with Proxy(server) as proxy:
        reader = Mapper("m", proxy.url)
        assert len(reader.all_gather()) == 1000 and reader.reduce()[0] == 499_500
        assert 2 <= proxy.trips <= 8
    assert "cmdstat_keys" not in server.client.info("commandstats")


def test_expired_values_go_even_if_nobody_comes_back(server):
    mapper = Mapper("m", f"{server.url}?timeout=0.5", ttl=0.1)
    mapper.map(1, "small")
    mapper.map(np.ones(200_000), "large")
    wait_until(lambda: server.footprint() == (0, 0))
