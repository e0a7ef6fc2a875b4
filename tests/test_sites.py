"""A site is one client of a larger run."""

import json
from pathlib import Path

import pytest
import redpoll
from clients import APP, began, held
from fleets import Fleet
from helpers import bits, command, history, is_alive, wait_until, write


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


@pytest.mark.slow
def test_sites_give_what_a_flat_run_gives(fleet):
    flags = ["--rounds=3", "--seed=4", "--strategy=fedavgm", "--config=x=2"]
    flags.append("--config=in_train=ctx.config['samples'] = ord(ctx.client) - 96")
    run, top = fleet.run("--clients=3", *flags), fleet.join
    others = [
        fleet.worker("e", "--once"),
        fleet.start("run", "app.py", "--join", top, "--name=south", "--clients=c,d", "--out=south"),
        fleet.run("--join", top, "--name=north", "--clients=2", "--audit=audit.jsonl", out="north"),
        fleet.worker("a", "--once", "--save-model=a.safetensors"),
        fleet.worker("b", "--once"),
    ]
    for process in [run, *others]:
        process.ends(0)
    command("run", "app.py", "--clients=a,b,c,d,e", "--out=flat", *flags)
    final = redpoll.load("out/model.safetensors")
    assert final["w"] == pytest.approx(redpoll.load("flat/model.safetensors")["w"], rel=1e-6)
    for tiers, flat in zip(history("out"), history("flat"), strict=True):
        assert tiers["clients"] == ["e", "north", "south"]
        assert tiers["samples"] == flat["samples"] == 15
        assert tiers["metrics"] == pytest.approx(flat["metrics"], rel=1e-6)
    for path in ("a.safetensors", "north/model.safetensors"):
        assert bits(redpoll.load(path)) == bits(final)
    sent = [json.loads(line) for line in Path("audit.jsonl").read_text().splitlines()]
    assert [x["content"]["score"]["samples"] for x in sent if x["message"] == "train"] == [3] * 3


@pytest.mark.slow
def test_a_site_that_is_cut_off_calls_its_clients_off_and_rolls_them_back(fleet):
    held("b-2")
    run = fleet.run("--clients=site,c", "--rounds=3", "--quorum=0.5", "--deadline=8")
    fleet.worker("c")
    fleet.run("--join", fleet.join, "--name=site", "--clients=a,b", out="site")
    fleet.worker("a"), fleet.worker("b")
    child = began("b-2")
    run.ends(0)
    wait_until(lambda: not is_alive(child))
    assert [line["clients"] for line in history("out")] == [["site", "c"], ["c"], ["site", "c"]]
    assert history("out")[2]["client_metrics"]["site"]["train.calls"] == 2


def test_a_sites_failures_stay_there(fleet):
    run = fleet.run("--clients=1", "--rounds=1")
    flags = ["run", "app.py", "--join", fleet.join, "--clients=ward-7", "--out=site"]
    assert "keeps state" in command(*flags, "--strategy=fedadam", status=1)
    site = fleet.start(*flags, "--config=in_train=1 / 0")
    assert "train raised RoundFailed" in run.ends(1) and "ward-7" not in run.log
    site.says("(?s)client ward-7.*ZeroDivisionError")


def test_a_site_whose_clients_all_sit_out_keeps_their_state(fleet):
    late = (
        "ctx.state['calls'] += 1\n        if ctx.client == 'a' and ctx.state['calls'] == 1: return"
    )
    source = APP.replace('"calls", 0) + 1', f'"calls", 0)\n        {late}')
    write("app.py", source)
    run = fleet.run("--clients=site,b", "--rounds=2")
    flags = ["--join", fleet.join, "--name=site", "--clients=a", "--retries=inf", "--out=site"]
    fleet.start("run", "app.py", *flags), fleet.worker("b")
    run.ends(0)
    assert [line["clients"] for line in history("out")] == [["b"], ["site", "b"]]


@pytest.mark.parametrize("clients", ["a", "1"])
@pytest.mark.slow
def test_a_sites_worker_gets_the_final_model_later(fleet, clients):
    run = fleet.run("--clients=1", "--rounds=1")
    site = fleet.run("--join", fleet.join, "--name=site", f"--clients={clients}", out="site")
    for process in [fleet.worker("a", "--once"), run, site]:
        process.ends(0)
    site.start().says("listening")
    late = fleet.worker("a", "--once", "--save-model=late.safetensors")
    run.start(), late.ends(0)
    assert bits(redpoll.load("late.safetensors")) == bits(redpoll.load("out/model.safetensors"))
