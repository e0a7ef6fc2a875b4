"""What a run records of its clients, and what scripts, scrapers and service managers get."""

import json
import math
import os
import re
import shlex
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import redpoll
from browser import address, get
from clients import APP, began, held
from fleets import Fleet
from helpers import ROOT, command, history, is_alive, run, wait_until, write_history
from prometheus_client.parser import text_string_to_metric_families


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


def scrape(url):
    families = text_string_to_metric_families(get(url + "metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    return {(x.name.removeprefix("redpoll_"), *x.labels.values()): x.value for x in samples}


@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1), ("f4", 1e30), ("f8", 1), ("f2", 1)])
def test_distances(dtype, scale):
    app, rng = redpoll.App(), np.random.default_rng(0)
    weights = (rng.normal(size=(3, 40_001)) * scale).astype(dtype)
    weights[:, 5] = -np.inf
    app.train(lambda model, ctx: ({"w": weights[ctx.index], "n": np.array(ctx.index * 999)}, 1))
    model = {"w": weights[0], "n": np.array(0)}
    [r] = redpoll.Run(app, 3, model=model, out="out", runner=redpoll.LocalRunner(0)).rounds(1)
    gaps = np.delete(weights, 5, 1).astype(float) - np.delete(r.model["w"], 5)
    assert list(r.distances.values()) == pytest.approx(np.linalg.norm(gaps, axis=1), rel=1e-5)
    assert history("out")[0]["distances"] == r.distances


def test_the_timeline_leaves_out_the_wait_for_a_process(fleet):
    once = "os.path.exists(ctx.client) or (os.mkdir(ctx.client), 1 / ctx.index); time.sleep(0.2)"
    flags = ["--clients=2", "--rounds=1", "--workers=1", "--retries=1", "--out=out"]
    command("run", "app.py", *flags, f"--config=in_train={once}")
    [line] = history("out")
    (failed, again, scored), (trained, _) = line["timeline"].values()
    assert [(x[0], x[3]) for x in (failed, again, scored)] == [
        ("train", False),
        ("train", True),
        ("evaluate", True),
    ]
    assert trained[1] + 0.2 <= trained[2] <= again[1] <= again[2] - 0.2 < line["seconds"]


def test_history_goes_into_pandas():
    import pandas as pd

    app = redpoll.App()
    app.train(lambda model, ctx: (model, 2, {"loss": [math.nan, 0.5, 0.25][ctx.round - 1]}))
    settings = {"model": np.zeros(1), "out": "out", "runner": redpoll.LocalRunner(0)}
    first = redpoll.Run(app, 3, **settings)
    assert first.history == []
    assert [len(first.history) for _ in first.rounds(2)] == [1, 2]
    resumed = redpoll.Run(app, 3, **settings)
    list(resumed.rounds(3))
    table = pd.DataFrame(resumed.history).set_index("round")
    columns = ["train.loss", "clients", "failures", "samples", "seconds", "time"]
    assert list(table) == [*columns, "bytes_up", "bytes_down"]
    assert table["train.loss"].idxmin() == 3 and table["train.loss"].isna().sum() == 1
    assert table.loc[2, ["clients", "failures", "samples"]].tolist() == [3, 0, 6]


def test_metrics(fleet):
    odd = 'a"b\\c\nd}'
    fleet.start_manager("--dashboard=127.0.0.1:0").worker("a", f"--kind={odd}")
    held("a-3")
    run = fleet.start("run", "app.py", "--manager", fleet.admin, "--clients=1", "--rounds=3")
    url = address(fleet.start("dashboard", "--listen=127.0.0.1:0"))
    began("a-3")
    found = scrape(url)
    assert (found["run_round", "app"], found["run_live", "app"]) == (2, 1)
    assert (found["round_metric", "train.calls", "app"], found["round_clients", "app"]) == (2, 1)
    found = scrape(address(fleet.manager))
    assert (found["workers", odd, "leased"], found["workers", odd, "free"]) == (1, 0)
    assert (found["manager_up",], found["requests_waiting",]) == (1, 0)
    run.kill()
    assert scrape(url)["run_live", "app"] == 0


@pytest.mark.slow
def test_the_dashboard_refuses_what_it_should(fleet):
    write_history("runs/one", [{}]), write_history("private", [{}])
    url = address(fleet.start("dashboard", "--listen=127.0.0.1:0"))
    assert get(url + "api/round?run=one&round=1", Host="localhost:9")[0] == 200
    assert get(url + "api/runs", Host="rebound.example")[0] == 403
    assert get(url + "api/runs", "POST")[0] == 405
    assert get(url + "api/runs", Cookie="x" * 100_000)[0] == 431
    for path in ["../private", f"{Path.cwd()}/private", "one&round=2", "%00"]:
        assert get(f"{url}api/round?round=1&run={path}")[0] == 404
    assert get(url + "../private/rounds.jsonl")[0] == 404
    with socket.create_connection(("127.0.0.1", int(url.split(":")[2][:-1])), 30) as silent:
        assert silent.recv(1) == b""


def test_a_token_is_kept_and_never_logged(fleet):
    server = fleet.start("dashboard", "--listen=127.0.0.1:0", "--token-file=secret/token")
    url, token = address(server), Path("secret/token").read_text().strip()
    assert token not in server.log and os.stat("secret/token").st_mode & 0o077 == 0
    url = address(server.kill().start())
    for path in ("metrics", "api/runs", "api/fleet"):
        assert get(url + path)[0] == get(url + path, Authorization="Bearer ")[0] == 401
    assert get(url + "metrics", Authorization=f"Bearer {token}", Host="proxy.example")[0] == 200
    Path("empty").write_text("\n")
    flags = ["--listen=127.0.0.1:0", "--token-file=empty"]
    assert "empty holds no token" in command("dashboard", *flags, status=1)
    assert "there is no folder nowhere" in command("dashboard", "nowhere", status=1)


def test_a_damaged_history_costs_only_its_run(fleet):
    endings = {"torn": '{"format":1,"ro', "damaged": "[[[\n", "later": '{"format":99,"x":1}\n'}
    for name, ending in endings.items():
        with write_history(f"runs/{name}", [{}]).open("a") as file:
            file.write(ending)
    Path("runs/pipe/resume").mkdir(parents=True), Path("runs/pipe/resume/lock").touch()
    os.mkfifo("runs/pipe/rounds.jsonl"), Path("runs/loop").symlink_to("loop")
    url = address(fleet.start("dashboard", "--listen=127.0.0.1:0"))
    damaged, later, pipe, torn = json.loads(get(url + "api/runs")[1])["runs"]
    assert "is damaged" in damaged["error"] and "upgrade" in later["error"]
    assert "not a regular file" in pipe["error"] and (torn["round"], torn["error"]) == (1, None)
    assert "line 2 is damaged" in get(url + "api/curves?run=damaged")[1]


def test_a_log_in_json(fleet):
    flags = ["--clients=a,b\nc", "--rounds=2", "--quorum=0.5", "--log-format=json"]
    run = fleet.run(*flags)
    worker = fleet.worker("a", "--once", "--log-format=json")
    fleet.worker("b\nc", "--set=in_train=1 / 0")
    lines = [json.loads(line) for line in (run.ends(0) + worker.ends(0)).splitlines()]
    assert all(line["time"] and line["message"] for line in lines)
    assert [line["metrics"]["train.calls"] for line in lines if "round" in line] == [1, 2]
    assert any("ZeroDivisionError" in x["message"] for x in lines if x["level"] == "warning")
    failed = command("--log-format=json", "inspect", "missing.npz", status=1)
    assert json.loads(failed)["level"] == "error"


def test_tables_as_json():
    for name, x in [("a", 0), ("b", 1), ("c", 100)]:
        redpoll.save({"w": np.array([x, np.inf], "f")}, f"{name}.npz")
    found = json.loads(command("inspect", "a.npz", "b.npz", "c.npz", "--json"))
    assert [(x["distance"], x["note"]) for x in found["files"]][1:] == [
        (0, ""),
        (99, "far from the rest"),
    ]
    tensor = {"name": "w", "dtype": "float32", "shape": [2], "bytes": 8, "nans": 0, "infinities": 1}
    assert found["files"][0]["tensors"] == [tensor] and "c.npz lies far" in found["findings"][0]
    assert json.loads(command("store", "ls", ".", "--json")) == []
    command("store", "put", "shared", "visits", "no\nrth", "--value=1", "--ttl=100")
    [mapper] = json.loads(command("store", "ls", "shared", "--json"))
    [key] = json.loads(command("store", "ls", "shared", "visits", "--json"))
    assert mapper == {"name": "visits", "keys": 1, "bytes": key["bytes"]}
    assert (key["key"], key["expires"] - key["written"]) == ("no\nrth", pytest.approx(100, abs=1))


def test_completions():
    Path("script").write_text(command("completions", "bash"))
    ask = "COMP_WORDS=(redpoll worker --tr); COMP_CWORD=2; _redpoll redpoll --tr worker"
    assert run(["bash", "-c", f". ./script; {ask}; echo $COMPREPLY"]) == "--train-only\n"
    assert all("train-only" in command("completions", shell) for shell in ("zsh", "fish"))


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=lambda sent: sent.name)
@pytest.mark.slow
def test_a_clean_stop(fleet, sent):
    hold, run = held("a-2"), fleet.run("--clients=1", "--rounds=2", "--dashboard=127.0.0.1:0")
    worker, child = fleet.worker("a"), began("a-2")
    others = [
        fleet.start("dashboard", "--listen=127.0.0.1:0"),
        fleet.start("proxy", "--listen=127.0.0.1:0", f"--to=127.0.0.1:{fleet.port}"),
        fleet.start("manager", "--listen=127.0.0.1:0"),
    ]
    for process in [worker, run, *others]:
        process.says("127.0.0.1"), process.popen.send_signal(sent)
        assert "Traceback" not in process.ends(128 + sent, 20)
    assert "stopped after round 1" in run.log and not is_alive(child)
    assert not list(Path().glob("**/*scratch"))
    hold.unlink(), worker.start(), run.start().ends(0)
    assert [line["metrics"]["train.calls"] for line in history("out")] == [1, 2]


def test_the_command_of_the_systemd_unit(fleet):
    unit = dict(
        re.findall(r"^(\w+)=(.*)", (ROOT / "packaging/redpoll-worker.service").read_text(), re.M)
    )
    assert unit["Environment"].removeprefix("HOME=") in unit["ExecPaths"].split()
    assert unit["SupplementaryGroups"].split() == ["video", "render"]
    run, line = fleet.run("--clients=1", "--rounds=1"), unit["ExecStart"]
    for specifier, meaning in {"%d": "out", "%H": "pi", "%S": ".", "/opt/redpoll/": ""}.items():
        line = line.replace(specifier, meaning)
    worker = fleet.start(*shlex.split(line)[1:])
    run.ends(0), wait_until(lambda: "has ended" in worker.log), worker.popen.terminate()
    worker.ends(int(unit["SuccessExitStatus"]))


@pytest.mark.parametrize("template", ["numpy", "pytorch"])
@pytest.mark.slow
def test_a_new_app_runs_as_it_is(template):
    printed = command("new", "my app", "--template", template)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run(["sh", "-ec", printed[printed.index("cd ") :]], env={**os.environ, "PATH": path})
    first, *_, last = (line["metrics"] for line in history("my app/runs/app"))
    assert last["test.accuracy"] > 0.85 and last["test.loss"] < first["test.loss"] / 2
    assert f"{last['test.accuracy']}" in run([sys.executable, "my app/app.py"])
    Path("my app/app.py").write_text("mine")
    assert "is there already" in command("new", "my app", status=1)
    assert Path("my app/app.py").read_text() == "mine"
