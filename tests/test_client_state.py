"""A client's state belongs to one history: copies, backups, losses and resets."""

import os
import shutil
from pathlib import Path

import pytest
import redpoll
from clients import APP, began, held, is_as_simulated
from fleets import Fleet
from helpers import command, history, wait_until
from test_run import INLINE, app_of

pytestmark = pytest.mark.slow

BY_STEP = "--config=in_train=ctx.state['calls'] = ctx.state.get('calls', 0) + ctx.config['more']"


class Study:
    """The workers `a` and `b`, and runs that meet them through a manager or a store."""

    def __init__(self, fleet, way):
        self.fleet = fleet
        self.way = "--store=store" if way == "store" else f"--manager={fleet.admin}"
        self.joins = "--store=store" if way == "store" else f"--join={fleet.join}"
        if way == "manager":
            fleet.start_manager()
        self.workers = [self.worker(name) for name in "ab"]

    def worker(self, name):
        worker = self.fleet.start("worker", "app.py", self.joins, f"--name={name}", f"--dir={name}")
        worker.says("has joined")
        return worker

    def play(self, last, *flags, out="out", status=0):
        own = ["--clients=a,b", f"--rounds={last}", f"--out={out}"]
        return command("run", "app.py", self.way, *own, *flags, status=status)


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


@pytest.fixture(params=["manager", "store"])
def study(request, fleet):
    return Study(fleet, request.param)


def calls(client, out="out"):
    return [line["client_metrics"].get(client, {}).get("train.calls") for line in history(out)]


def test_a_copy_and_its_original_each_go_on_with_their_own_state(study):
    study.play(3, BY_STEP, "--config=more=0")
    shutil.copytree("out", "copy")
    study.play(4, BY_STEP, "--config=more=0")
    study.play(7, BY_STEP, "--config=more=99", out="copy")
    study.play(5, BY_STEP, "--config=more=0")
    assert calls("a") == [1, 2, 3, 4, 5]
    assert calls("a", "copy") == [1, 2, 3, 103, 203, 303, 403]


@pytest.mark.parametrize("lead", [1, 2], ids=["same round", "later round"])
def test_a_rolled_back_run_never_gets_another_historys_state(study, lead):
    study.play(2)
    shutil.copytree("out", "second")
    study.play(3)
    os.rename("out", "third"), os.rename("second", "out")
    study.play(2 + 2 * lead - 1, BY_STEP, "--config=more=99")
    shutil.rmtree("out"), os.rename("third", "out")
    # The quorum must not hide it, since the clients are not at fault.
    printed = study.play(6, "--quorum=0.5", "--retries=inf", status=1)
    assert "2 clients (a, b): StateIsLost: its ctx.state of round 3 has been overwritten" in printed
    assert "--reset-state" in printed and "--dir" not in printed
    study.play(5, "--reset-state=*")
    assert calls("b") == [1, 2, 3, 1, 2]


def test_a_lost_folder_is_named_and_reset_once(study):
    study.play(2)
    shutil.rmtree("b/state")
    printed = study.play(3, status=1)
    assert "client b: StateIsLost: its ctx.state of round 2 is not in its worker's --dir" in printed
    assert "the run's clients are a, b" in study.play(3, "--reset-state=c", status=1)
    assert "emptied the ctx.state of client b" in study.play(3, "--reset-state=b")
    assert "emptied" not in study.play(4, "--reset-state=b")
    assert (calls("a"), calls("b")) == ([1, 2, 3, 4], [1, 2, 1, 2])
    assert [line.get("reset_state") for line in history("out")] == [None, None, ["b"], None]

    shutil.rmtree("b/state")
    assert "first start the run without it" in study.play(5, "--reset-state=b", status=1)
    study.play(5, status=1), study.play(5, "--reset-state=b")
    assert calls("b")[-1] == 1


def test_a_workers_own_trouble_costs_only_that_worker(fleet):
    study = Study(fleet, "manager")
    study.play(2)
    shutil.copytree("a/state", "older")
    study.play(4)
    shutil.rmtree("a/state"), os.rename("older", "a/state")
    assert "--dir was restored from an older copy" in study.play(5, "--quorum=0.5")
    for path in Path("a/state").glob("*/*"):
        path.write_bytes(path.read_bytes()[:-1])
    assert "its ctx.state of round 4 is damaged" in study.play(6, "--quorum=0.5")
    assert [line["clients"] for line in history("out")[4:]] == [["b"], ["b"]]


def counting(model, ctx):
    ctx.state["calls"] = ctx.state.get("calls", 0) + 1
    return model, 1, {"calls": ctx.state["calls"]}


def test_a_simulation_stops_when_its_folder_lacks_a_state():
    def play(last, **more):
        settings = {"out": "out", "quorum": 0.1, "runner": INLINE, **more}
        return list(redpoll.Run(app_of(train=counting), 2, **settings).rounds(last))

    play(1)
    shutil.copytree("out/resume/clients", "early")
    play(3)
    shutil.copytree("early", "out/resume/clients", dirs_exist_ok=True)
    with pytest.raises(redpoll.RoundFailed, match="torn copy") as caught:
        play(4)
    assert list(caught.value.failures) == ["0", "1"]
    assert play(4, reset_state=["0", "1"])[0].metrics == {"train.calls": 1}


def test_workers_keep_the_state_of_the_last_three_backups(study):
    for last in (2, 4, 6, 8):
        study.play(last)
        assert "the ctx.state of 2 clients is not in it" in command(
            "backup", "out", f"backups/{last}"
        )
    study.play(14)
    assert len(list(Path("a/state").glob("*/*"))) == 5
    for last in (8, 4, 6, 4):
        shutil.rmtree("out"), shutil.copytree(f"backups/{last}", "out")
        study.play(10)
        assert calls("a") == list(range(1, 11))
    assert is_as_simulated("--clients=a,b", "--rounds=10")
    assert "overwritten" in study.play(10, out="backups/2", status=1)


def test_a_backup_that_fails_takes_no_other_backups_place(fleet):
    study = Study(fleet, "store")
    Path("empty").mkdir(), Path("link").symlink_to("empty")
    for last, to in enumerate(["first", "link", "link", "last"], 1):
        study.play(last), command("backup", "out", to, status=int(to == "link"))
    Path("out/resume/backups/9").touch()
    assert study.play(9).count("won't keep their state for a backup") == 1
    study.play(3, out="first")
    assert calls("a", "first") == [1, 2, 3]


def test_resetting_an_old_copy_leaves_the_originals_state(fleet):
    study = Study(fleet, "store")
    study.play(2), shutil.copytree("out", "old"), study.play(6)
    os.rename("out", "original"), os.rename("old", "out")
    study.play(5, "--reset-state=*")
    shutil.rmtree("out"), os.rename("original", "out")
    study.play(7)
    assert calls("a") == list(range(1, 8))


def test_a_site_keeps_its_clients_state_for_a_backup(fleet):
    flags, hold = ["--clients=site", "--rounds=8"], held("a-3")
    top = fleet.run(*flags)
    site = ["--join", fleet.join, "--name=site", "--clients=a,b", "--out=site"]
    relay = fleet.start("run", "app.py", *site)
    began("a-3"), command("backup", "out", "backup"), hold.unlink()
    top.ends(0), relay.ends(0)
    expected = Path("out/model.safetensors").read_bytes()
    shutil.rmtree("out"), os.rename("backup", "out")
    top.start().says("going on after round 2"), relay.start()
    top.ends(0)
    assert Path("out/model.safetensors").read_bytes() == expected


def test_backups_of_a_live_run_with_short_rounds_all_open(fleet):
    flags = ["--clients=3", "--strategy=fedadam", "--keep-best=evaluate.w:min", "--workers=0"]
    live = fleet.start("run", "app.py", "--rounds=1000000", "--out=out", *flags)
    live.says("round 3/")
    for number in range(12):
        command("backup", "out", f"copy-{number}")
    rounds = [len(history(f"copy-{number}")) for number in range(12)]
    wait_until(lambda: f"round {rounds[-1] + 1}/" in live.log)
    live.kill()
    assert rounds == sorted(rounds) and rounds[0] < rounds[-1]
    calm = [line["metrics"] for line in history("out")[: rounds[-1] + 1]]
    for number, last in enumerate(rounds):
        printed = command("run", "app.py", f"--rounds={last + 1}", f"--out=copy-{number}", *flags)
        assert "warning" not in printed
        assert [line["metrics"] for line in history(f"copy-{number}")] == calm[: last + 1]
        best = [Path(out, "best.safetensors").read_bytes() for out in ("out", f"copy-{number}")]
        assert best[0] == best[1]


def test_a_backup_is_whole_or_not_there(fleet):
    assert "no committed round" in command("backup", "nothing", "copy", status=1)
    command("run", "app.py", "--clients=1", "--rounds=1", "--out=out", "--strategy=fedadam")
    assert "give a new folder" in command("backup", "out", "out", status=1)
    Path("out/resume/strategy-1").write_bytes(b"x")
    assert "strategy's state is damaged" in command("backup", "out", "copies/a", status=1)
    Path("out/resume/strategy-1").unlink()
    assert "strategy-1 is missing" in command("backup", "out", "copies/a", status=1)
    with Path("out/resume/model-1").open("ab") as file:
        file.write(b"x")
    assert "the model of round 1 is damaged" in command("backup", "out", "copies/a", status=1)
    assert not Path("copy").exists() and not list(Path("copies").iterdir())


@pytest.mark.parametrize("name", ["model-2", "strategy-2", "checkpoint"])
def test_a_torn_copy_says_so(name):
    list(redpoll.Run(app_of(), 2, strategy="fedadam", out="out", runner=INLINE).rounds(2))
    Path("out/resume", name).unlink()
    with pytest.raises(redpoll.CannotResume, match=r"copy is torn: `redpoll backup`"):
        redpoll.Run(app_of(), 2, strategy="fedadam", out="out")
