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
from wire import Peer, message


def with_proxies(**variables):
    return {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | variables


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def tinyproxy(fleet):
    port = free_port()
    write("proxy.conf", f"Port {port}\nListen 127.0.0.1\nLogLevel Connect\nBasicAuth me s3cret\n")
    assert shutil.which("tinyproxy"), "install tinyproxy; `make servers` tries to"
    process = fleet.start("-d", "-c", "proxy.conf", program=["tinyproxy"])
    wait_until(lambda: listens(port))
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


def test_a_star_exempts_every_host_and_address(fleet):
    dead = f"127.0.0.1:{free_port()}"
    for exemption in [{"NO_PROXY": "*"}, {"NO_PROXY": "", "no_proxy": "x.test, *"}]:
        for proxy in (f"http://{dead}", f"ftp://{dead}"):
            command("status", fleet.admin, env=with_proxies(HTTPS_PROXY=proxy, **exemption))


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"])
@pytest.mark.slow
def test_trouble_with_a_proxy_names_its_variable(fleet, variable):
    for scheme, cause in [("http", "refused"), ("socks5", "refused"), ("ftp", "starts with http")]:
        env = with_proxies(**{variable: f"{scheme}://me:s3cret@127.0.0.1:{free_port()}"})
        said = command("status", fleet.admin, status=1, env=env)
        assert variable in said and cause in said and "s3cret" not in said


def test_a_socks_proxy(fleet):
    port, flags = free_port(), ["-i", "127.0.0.1", "-u", "me", "-P", "s3cret"]
    assert shutil.which("microsocks"), "install microsocks; `make servers` tries to"
    proxy = fleet.start(*flags, "-p", port, program=["microsocks"])
    wait_until(lambda: listens(port))
    url = fleet.join.read_text().replace("127.0.0.1", "localhost")
    fleet.worker("a", url=url, env=with_proxies(all_proxy=f"socks5://me:s3cret@127.0.0.1:{port}"))
    fleet.worker("b", env=with_proxies(HTTPS_PROXY=f"socks5h://me:s3cret@127.0.0.1:{port}"))
    for name in "ab":
        assert fleet.connect().request(name).get_function("echo")(1) == 1
    refused = with_proxies(all_proxy=f"socks5://me:wr0ng@127.0.0.1:{port}")
    said = command("status", fleet.admin, status=1, env=refused)
    assert "all_proxy" in said and "credentials" in said and "wr0ng" not in said
    proxy.kill()
    wait_until(lambda: fleet.names() == [])


def test_the_manager_names_an_ingress_that_gives_each_call_a_connection(fleet):
    with Peer(fleet, fleet.join) as joining, Peer(fleet, fleet.join) as attending:
        summonses = joining.join("pi")
        with Peer(fleet, fleet.admin) as user:
            lease, session = user.stream("Lease"), attending.stream("Attend")
            lease.send(message(f4=message(f2="pi")))
            session.send(message(f5=next(summonses)))
            fleet.manager.says("worker pi is refused: .* only TCP passthrough works")


def test_a_manager_behind_nat():
    with Fleet() as fleet, Relay(None) as router:
        router.port = fleet.start_manager("--advertise", router.address).port
        assert f"@{router.address}/" in Path("manager/join.url").read_text()
        fleet.worker("pi")
        assert redpoll.connect_manager(fleet.admin).request().name == "pi"
        assert len(router.sockets) == 4
