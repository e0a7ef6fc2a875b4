"""Gateways, companies' proxies and NAT."""

import os
import shutil
import socket
from pathlib import Path

import pytest
import redpoll
from fleets import Fleet, Relay
from helpers import command, wait_until, write
from servers import free_port


def with_proxies(**variables):
    return {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | variables


@pytest.fixture
def tinyproxy(fleet):
    port = free_port()
    write("proxy.conf", f"Port {port}\nListen 127.0.0.1\nLogLevel Connect\nBasicAuth me s3cret\n")
    assert shutil.which("tinyproxy"), "install tinyproxy; `make servers` tries to"
    process = fleet.start("-d", "-c", "proxy.conf", program=["tinyproxy"])

    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(answers)
    return process, f"127.0.0.1:{port}"


def test_workers_share_a_gateway_and_outlast_it(fleet):
    address = f"127.0.0.1:{free_port()}"
    proxy = fleet.start("proxy", "--listen", address, f"--to=127.0.0.1:{fleet.port}")
    fleet.worker("a", "--via", address)
    fleet.worker("b", url=fleet.join.read_text().replace(f"127.0.0.1:{fleet.port}", address))
    proxy.kill()
    wait_until(lambda: fleet.names() == [])
    proxy.start()
    content = os.urandom(5_000_000)
    for name in "ab":
        assert fleet.connect().request(name, timeout=60).get_function("echo")(content) == content


def test_a_companys_proxy(fleet, tinyproxy):
    proxy, address = tinyproxy
    fleet.worker("inside", env=with_proxies(HTTPS_PROXY=f"http://me:s3cret@{address}"))
    fleet.worker("exempt", env=with_proxies(https_proxy=address, NO_PROXY="x.test,127.0.0.0/8"))
    assert fleet.connect().request("inside").get_function("echo")(1) == 1
    refused = with_proxies(HTTPS_PROXY=f"http://me:wr0ng@{address}")
    said = command("status", fleet.admin, status=1, env=refused)
    assert "HTTPS_PROXY" in said and "wr0ng" not in said
    proxy.kill()
    wait_until(lambda: fleet.names() == ["exempt"])


def test_a_manager_behind_nat():
    with Fleet() as fleet, Relay(None) as router:
        router.port = fleet.start_manager("--advertise", router.address).port
        assert f"@{router.address}/" in Path("manager/join.url").read_text()
        fleet.worker("pi")
        assert redpoll.connect_manager(fleet.admin).request().name == "pi"
        assert len(router.sockets) == 4
