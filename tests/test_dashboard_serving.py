"""The dashboard as it is deployed: beyond loopback, behind nginx, and scraped by Prometheus."""

import json
import os
import re
import socket
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest
import trustme
from browser import address, chromium, get, opened
from clients import APP, began, held
from dashboards import chart, serve
from fleets import Fleet
from helpers import REDPOLL, ROOT, history, run, wait_until, write, write_history
from playwright.sync_api import expect
from servers import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


def listens(process, port):
    def accepts():
        assert process.popen.poll() is None, process.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(accepts)


def test_beyond_loopback():
    write_history("runs/one", [{"metrics": {"train.loss": 0.5}}])
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    run(["unshare", "--net", *as_root, sys.executable, __file__])


def visit_from_another_host():
    """Runs in an empty network namespace. The dashboard gets another, joined by a cable."""
    with Fleet() as fleet, chromium("10.9.0.1") as browser:
        server = fleet.start(
            "dashboard", "--listen=0.0.0.0:7401", program=["unshare", "--net", *REDPOLL]
        )
        server.says(
            f"at http://{socket.gethostname()}:7401/ and its token is in runs/dashboard.token"
        )
        there = f"nsenter --net --target {server.popen.pid}"
        run(
            [
                "sh",
                "-ec",
                f"""
            ip link add here type veth peer name there netns {server.popen.pid}
            ip address add 10.9.0.2/24 dev here; ip link set here up
            {there} ip address add 10.9.0.1/24 dev there; {there} ip link set there up
        """,
            ]
        )
        url, token = "http://10.9.0.1:7401/", Path("runs/dashboard.token").read_text().strip()
        for path in ("metrics", "api/runs", "api/curves?run=one", "api/round?run=one&round=1"):
            assert get(url + path)[0] == get(url + path, Host="localhost")[0] == 401
            assert get(url + path, Authorization=f"Bearer {token}")[0] == 200
        with opened(browser, url) as page:
            page.get_by_label("Token").fill(token), page.get_by_label("Token").press("Enter")
            expect(chart(page, "train.loss")).to_contain_text("one 0.5")
        assert token not in server.log


def documented(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/dashboard.md").read_text(), re.S)[1]


def test_behind_nginx_with_tls_and_a_prefix(fleet, browser):
    write_history("runs/one", [{"metrics": {"train.loss": n}} for n in range(3)])
    server, port = (
        fleet.start("dashboard", "--listen=127.0.0.1:0", "--token-file=token"),
        free_port(),
    )
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("tls.pem")
    site = documented("nginx").replace("listen 443", f"listen 127.0.0.1:{port}")
    site = re.sub(
        r"/etc/ssl/\S+;", "tls.pem;", site.replace("http://127.0.0.1:7401/", address(server))
    )
    folders = " ".join(
        f"{x}_temp_path .;" for x in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    alone = "daemon off; master_process off; pid nginx.pid; events {}"
    write("nginx.conf", f"{alone} http {{ access_log off; {folders} {site} }}")
    listens(
        fleet.start("-p", Path.cwd(), "-c", "nginx.conf", "-e", "stderr", program=["nginx"]), port
    )
    url, token = f"https://127.0.0.1:{port}/redpoll", Path("token").read_text().strip()
    with opened(browser, f"{url}#token={token}", ignore_https_errors=True) as page:
        expect(chart(page, "train.loss")).to_contain_text("one 2")
        page.locator("#round-number").fill("2"), page.reload()
        expect(page.locator("#round-summary")).to_contain_text("Round 2:")
        assert page.url.startswith(f"{url}/?") and token not in page.url
        assert page.request.get(f"{url}/metrics").status == 401
        server.kill()
        expect(page.locator("#trouble")).to_contain_text("The server does not answer. This is old")


def test_prometheus_scrapes_the_metrics(fleet):
    odd, port = 'a"b\\c\nd}', free_port()
    write_history(f"runs/{odd}", [{"metrics": {f"train.{odd}": 2, "train.nan": None}}])
    fleet.start_manager().worker("a", f"--kind={odd}"), held("a-3")
    training = fleet.start("run", "app.py", "--manager", fleet.admin, "--clients=1", "--rounds=5")
    url = serve(fleet, "--manager", fleet.admin, "--token-file=token")
    config = documented("yaml").replace("127.0.0.1:7401", url.split("/")[2])
    config = re.sub(r"credentials_file: .*", "credentials_file: token", config)
    write("prometheus.yml", "global: {scrape_interval: 1s}\n" + config), began("a-3")
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=series"]
    listens(
        fleet.start(*flags, f"--web.listen-address=127.0.0.1:{port}", program=["prometheus"]), port
    )

    def query(expression, label="run"):
        status, text = get(
            f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': expression})}"
        )
        found = json.loads(text)["data"]["result"] if status == 200 else []
        return {series["metric"].get(label): series["value"][1] for series in found}

    wait_until(lambda: query("redpoll_run_round") == {"app": "2", odd: "1"})
    assert query("redpoll_run_last_round - redpoll_run_round") == {"app": "3"}
    assert query("redpoll_run_state", "state") == {"running": "1", "unknown": "1"}
    assert query('redpoll_workers{state="leased"}', "kind") == {odd: "1"}
    assert query('redpoll_round_metric{run!="app"}', "metric") == {
        f"train.{odd}": "2",
        "train.nan": "NaN",
    }
    assert query("redpoll_round_up_bytes") == {"app": str(history("runs/app")[-1]["bytes_up"])}
    training.kill()
    wait_until(lambda: query('redpoll_run_state{state=~"failed|killed"}') == {"app": "1"})


if __name__ == "__main__":
    visit_from_another_host()
