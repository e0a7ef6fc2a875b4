"""Runs whose workers die, hang, come back, and send what they should not."""

import shutil
import signal
import struct
import sys
import threading
from pathlib import Path

import pytest
import redpoll
from clients import APP, began, held, is_as_simulated
from fleets import Fleet
from helpers import ROOT, command, history, is_alive, run, wait_until, write
from wire import Peer, encoded, message


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


@pytest.mark.slow
def test_a_dead_client_is_waited_for_only_while_the_quorum_needs_it(fleet):
    flags = ["--clients=a,b,c", "--rounds=2"]
    holds, run = [held("c-1"), held("b-2")], fleet.run(*flags, "--quorum=0.6")
    _, b, c = (fleet.worker(name) for name in "abc")
    began("c-1"), c.kill(), began("b-2"), b.kill()
    run.says("waiting for b, c to join")
    holds[1].unlink(), b.start()
    run.ends(0)
    assert [line["clients"] for line in history("out")] == [["a", "b"]] * 2
    assert all("not there" in line["failures"]["c"] for line in history("out"))
    assert history("out")[1]["client_metrics"]["b"]["train.calls"] == 2


@pytest.mark.slow
def test_a_frozen_workers_late_update_counts_in_no_round(fleet):
    hold, next_round = held("b-1"), held("a-2")
    run = fleet.run(
        "--clients=a,b", "--rounds=2", "--quorum=0.5", "--deadline=5", "--evaluate-every=0"
    )
    fleet.worker("a")
    b = fleet.worker("b")
    began("b-1"), b.popen.send_signal(signal.SIGSTOP), hold.unlink()
    began("a-2")
    b.popen.send_signal(signal.SIGCONT)
    began("b-2"), next_round.unlink()
    run.ends(0)
    first, second = history("out")
    assert first["clients"] == ["a"] and "missed the deadline" in first["failures"]["b"]
    assert second["client_metrics"]["b"] == {"train.calls": 1, "train.round": 2, "train.x": 0}


def test_a_setup_that_outlasts_the_deadline_still_ends(fleet):
    fleet.run("--clients=1+", "--rounds=9999", "--quorum=0.1", "--deadline=1", "--interval=0.2")
    fleet.worker("a"), began("a-2")
    fleet.worker("b", "--set=in_setup=time.sleep(3)")
    wait_until(lambda: "b" in history("out")[-1]["clients"])


def test_one_huge_update_does_not_end_the_run():
    write("app.py", APP)
    flags = ["run", "app.py", "--clients=3", "--rounds=2", "--strategy=fedadam", "--quorum=0.5"]
    command(*flags, "--out=one", "--config=in_train=model['w'] += 3e38 * (ctx.client == '1')")
    for line in history("one"):
        assert line["clients"] == ["0", "2"] and "far from the rest" in line["failures"]["1"]
    assert "refused" not in command(*flags, "--config=in_train=model['w'] += 3e38", status=1)


def test_a_round_goes_on_with_those_that_are_left(fleet):
    run = fleet.run("--clients=2+", "--rounds=999", "--retries=inf", "--interval=1")
    fleet.worker("a"), fleet.worker("b")
    c = fleet.worker("c", "--set=in_train=Path('c.began').write_text('1'); time.sleep(600)")
    began("c"), c.kill()
    run.says(r"(?s)is tried again: 2 of 3.*round \d+/999")


def test_a_workers_paths_stay_there(fleet):
    run = fleet.run("--clients=a", "--rounds=1", "--config=size=100000")
    run.kill()
    worker = fleet.worker("a", "--dir=ward-7", waits=False)
    worker.says("trying again"), shutil.rmtree("ward-7/redpoll-scratch")
    assert "can't use a file" in run.start().ends(1) and "ward-7" not in run.log
    assert "ward-7/redpoll-scratch" in worker.log


@pytest.mark.slow
def test_a_call_that_is_cut_off_leaves_no_files(fleet):
    folders = "[os.environ['REDPOLL_CHILD'], *map(str, Path('b').glob('state/*'))]"
    litter = f"[Path(x, '.redpoll-half').touch() for x in {folders}]"
    held("b-2")
    run = fleet.run("--clients=a,b", "--rounds=3", "--quorum=0.5", "--deadline=5")
    fleet.worker("a"), fleet.worker("b", "--dir=b", f"--set=in_train=ctx.round == 2 and {litter}")
    began("b-2"), wait_until(lambda: len(list(Path("b").rglob("*-half"))) == 2)
    run.ends(0)
    assert not list(Path("b").rglob("*-half"))


DONE = b""
NONES = b"RPV\1" + struct.pack("<IBQ", 9 + 1_100_000, 11, 1_100_000) + bytes(1_100_000)
ANSWERS = {
    "max_reply allows": [message(f1=1, f2=2**40, f7=DONE)],
    "longer than its head says": [message(f1=1, f2=1, f3=b"xx", f7=DONE)],
    "not a Redpoll value": [message(f1=1, f2=9, f3=b"a pickle.", f7=DONE)],
    "items; put long lists in arrays": [
        message(f1=1, f2=len(NONES), f3=NONES[:600_000], f7=DONE),
        message(f1=1, f3=NONES[600_000:]),
    ],
    "expected a dict": [message(f1=1, f2=9, f3=b"RPV\1\1\0\0\0\0", f7=DONE)] * 2,
    "no answer": [message(f1=1, f9=b"")],
    "revoked": [message(f1=1, f8=message(f1=2, f2="your token is revoked"))],
}


def test_a_worker_that_breaks_the_protocol_costs_only_itself(fleet):
    run = fleet.run(
        "--clients=8", "--rounds=1", "--quorum=0.1", "--evaluate-every=0", "--config=size=5000"
    )

    for number, answer in enumerate(ANSWERS.values()):
        peer = fleet.enter_context(Peer(fleet, fleet.join))
        calls = peer.serve(peer.join(str(number)), answer)
        threading.Thread(target=list, args=[calls], daemon=True).start()
    fleet.worker("good")
    run.ends(0)
    [line] = history("out")
    assert line["clients"] == ["good"]
    for number, cause in enumerate(ANSWERS):
        assert cause in line["failures"][str(number)]


def compressed(*tensors):
    score = {"samples": 1, "metrics": {}}
    body = encoded({"score": score, "compressed": list(tensors), "saved": False})
    return [message(f1=1, f2=len(body), f3=body, f7=b"")]


def top_2(scale, first, second):
    return struct.pack("<fHHbb", scale, first, second, 1, 1)


def test_a_bad_compressed_update_or_resumption_costs_only_its_sender(fleet):
    answers = {
        "sound": compressed(top_2(1, 0, 1023)),
        "scale is inf": compressed(top_2(float("inf"), 0, 1)),
        "past its end": compressed(top_2(1, 0, 1024)),
        "takes 3 bytes when compressed": compressed(b"abc"),
        "and the model only 4096": compressed(bytes(5000)),
        "has 2 compressed tensors": compressed(top_2(1, 0, 1), 0),
        "tied to no earlier tensor": compressed(-1),
        "a string is no compressed tensor": compressed("w"),
        "does not go on from where it was cut": [message(f1=1, f2=9, f7=message(f4=message(f2=5)))],
        "asks for the model again": [message(f1=n, f7=message(f5=b"")) for n in (1, 2, 3, 4)],
    }
    names = [f"p{number}" for number in range(len(answers))]
    flags = ["--compress=topk:keep=0.002", "--config=size=1024", "--evaluate-every=0"]
    run = fleet.run(f"--clients={','.join(names)}", "--quorum=0", "--rounds=1", *flags)
    for name, answer in zip(names, answers.values(), strict=True):
        peer = fleet.enter_context(Peer(fleet, fleet.join))
        summonses = peer.join(name, capabilities=["compress", "custom-calls", "resume"])
        threading.Thread(target=list, args=[peer.serve(summonses, answer)], daemon=True).start()
    run.ends(0)
    [line] = history("out")
    for name, words in list(zip(names, answers, strict=True))[1:]:
        assert words in line["failures"][name]
    assert redpoll.load("out/model.safetensors")["w"].nonzero()[0].tolist() == [0, 1023]


@pytest.mark.slow
def test_a_run_outlasts_its_manager(fleet):
    fleet.start_manager()
    flags, hold = ["--clients=a,b", "--rounds=3"], held("b-2")
    run = fleet.start(
        "run", "app.py", "--manager", fleet.admin, "--out=out", "--quorum=0.5", *flags
    )
    fleet.worker("a"), fleet.worker("b"), began("b-2")
    fleet.manager.kill()
    run.says("trying again")
    hold.unlink(), fleet.manager.start()
    run.ends(0)
    assert is_as_simulated(*flags)


def test_ctrl_c_stops_a_run_that_waits(fleet):
    held("a-1")
    run = fleet.run("--clients=a,b", "--rounds=1")
    worker, child = fleet.worker("a", "--once"), began("a-1")
    run.popen.send_signal(signal.SIGINT)
    run.ends(130, 10)
    wait_until(lambda: not is_alive(child))
    assert worker.popen.poll() is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, 100, 201])
def test_chaos(seed):
    printed = run(
        [sys.executable, ROOT / "tests/chaos.py", "--kills=8", f"--seed={seed}"], timeout=280
    )
    assert "the same bits" in printed and not list(Path().iterdir())
    assert all(f"{x} between calls" in printed for x in ("coordinator", "worker") if seed == 100)
