"""`kill -9` in each secure phase and at each sync: the same bits, one charge, one opening."""

import re
import signal
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from helpers import command, history, wait_until
from private_runs import oracle, report, write_peers
from syncs import preloaded, set_trap, trapped_worker, wait_until_stopped
from test_secure_workers import Study, audit_of, model_of, simulated, with_one_key

pytestmark = pytest.mark.slow

TORCH = """
    from pathlib import Path
    import redpoll, torch

    app = redpoll.App()

    def network():
        layers = [torch.nn.Linear(256, 256), torch.nn.BatchNorm1d(256), torch.nn.Linear(256, 2)]
        return torch.nn.Sequential(*layers)

    app.init(lambda ctx: network().state_dict())

    @app.train
    def train(model, ctx):
        net, x = network(), torch.randn(32, 256) + ctx.index
        net.load_state_dict(model)
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        if ctx.state:
            optimizer.load_state_dict(ctx.state["optimizer"])
        loss = torch.nn.functional.cross_entropy(net(x), (x[:, 0] > ctx.index).long())
        loss.backward(), optimizer.step()
        ctx.state["optimizer"] = optimizer.state_dict()
        weights = {"old": model["0.weight"], "new": net.state_dict()["0.weight"]}
        redpoll.save(weights, Path(ctx.config["folder"], f"{ctx.client}-{ctx.round}.npz"))
        return net.state_dict(), 32, {"loss": loss.item()}
"""


@pytest.mark.timeout(600)
def test_five_workers_train_a_network_through_kills_and_no_single_update_is_seen():
    names, phases = list("abcde"), ["train", "mask", "open"]
    write_peers(names)
    Path("updates").mkdir()
    flags = ["--secure=min=all", f"--config=folder={Path('updates').absolute()}"]
    with Fleet(app=TORCH) as fleet:
        copied = {"env": preloaded(COPY_WRITES=Path("written").absolute())}
        run = fleet.run("--clients=a,b,c,d,e", "--rounds=6", *flags, **copied)
        set_trap("a", "train")
        workers = {}
        for name in names:
            audit, options = trapped_worker(name)
            demands = ["--peers=peers.txt", "--require-secure=min=all", "--threads=1"]
            workers[name] = fleet.worker(name, audit, *demands, waits=False, **options)
        kills = [*zip("abc", phases, strict=True), *zip("ded", phases, strict=True)]
        for number, (name, _) in enumerate(kills):
            stopped = wait_until_stopped(workers[name])
            victim = (stopped if number < 3 else run).kill()
            if number + 1 < len(kills):
                set_trap(*kills[number + 1])
            stopped.popen.send_signal(signal.SIGCONT)
            victim.start()
        run.ends(0, 300)

    written, updates = Path("written").read_bytes(), sorted(Path("updates").iterdir())
    assert len(updates) == 30 and len(written) > 30 * 8 * 256 * 256
    for path in updates:
        old, new = (redpoll.load(path)[name].ravel()[1000:1008] for name in ("old", "new"))
        words = np.rint(32 * (new.astype("f8") - old) * 2**28).astype("<i8")
        # The search finds what the coordinator does write.
        assert old.tobytes() in written or path.stem.endswith("-1")
        assert all(x.tobytes() not in written for x in (new, new - old, words))
    for name in names:
        for line in audit_of(name):
            if line["message"] == "train":
                assert line["content"].keys() == {"ticket", "layout", "words", "saved"}
                assert line["content"]["words"] is None and line["bytes"] < 2000
            elif line["message"] != "mask":
                assert line.get("bytes", 0) < 100
    assert model_of() == simulated("calm", names, 6, *flags)


def durable_state(folder):
    files = (x for x in Path(folder).rglob("*") if x.is_file())
    kept = (
        x for x in files if not re.search(r"/\.redpoll-|scratch|clients|manager|\.url|lock", str(x))
    )
    # Only the ledger's content tells of progress: other files have new secrets with each try.
    # So has a ledger, until its key is there.
    return {
        x: x.name == "ledger" and x.with_name("privacy.key").exists() and x.read_bytes()
        for x in kept
    }


def kill_at_each_sync(victim, folder, is_done):
    """Restarts `victim` until it `is_done`, killing it at the first sync after `folder` changes."""
    count, states = 1, []
    for _ in range(150):
        victim.options["env"] = preloaded(KILL_AT_SYNC=count)
        victim.start()
        wait_until(lambda: victim.popen.poll() is not None or is_done())
        if is_done():
            return len(states)
        assert victim.popen.returncode == -signal.SIGKILL, victim.log
        state = durable_state(folder)
        # A start may write the same again before it gets further.
        count = count + 1 if state in states else 1
        states += [state] * (state not in states)
    pytest.fail("it gets no further")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("victim", ["worker", "coordinator"])
def test_a_kill_at_each_sync(victim):
    terms = ["--secure", "--privacy=epsilon=8,rounds=2,clip=1"]
    with_one_key("abc")
    write_peers("abc")
    with Study("abc") as study:
        study.start_manager()
        study.add("bc" if victim == "worker" else "abc", "--peers=peers.txt", "--budget=epsilon=8")
        flags = [f"--manager={study.admin}", "--out=out", "--clients=a,b,c", "--rounds=2", *terms]
        first = {"env": preloaded(KILL_AT_SYNC=1)}
        run = study.start("run", "app.py", *flags, **(first if victim == "coordinator" else {}))
        if victim == "worker":
            flags = ["--peers=peers.txt", "--budget=epsilon=8"]
            worker = study.worker("a", *flags, waits=False, **first)
            worker.ends(-signal.SIGKILL)
            states = kill_at_each_sync(worker, ".redpoll/a", lambda: run.popen.poll() is not None)
        else:
            run.ends(-signal.SIGKILL)
            states = kill_at_each_sync(run, "out", lambda: run.popen.poll() == 0)
        run.ends(0)
    assert states >= 10
    assert model_of() == simulated("calm", "abc", 2, *terms, "--privacy-key=key")
    z = redpoll.privacy.noise(8, 1, 2, 1e-5)
    for folder in ["out", ".redpoll/a", ".redpoll/b"]:
        [budget] = report(folder)["budgets"]
        assert budget["releases"] == [{"noise": z, "rate": 1, "count": 2}]
    assert history("out")[-1]["epsilon"] == pytest.approx(oracle(z, 1, 2), rel=0.01)
    # However often it was asked, a site has sent one ticket, one upload and one key in each round.
    sent = [x for x in audit_of("b") if x["message"] in ("train", "mask", "open")]
    assert len({x["sha256"] for x in sent}) == len({(x["round"], x["message"]) for x in sent}) == 6


@pytest.mark.timeout(600)
def test_a_run_with_lots_that_is_killed_at_each_sync_charges_each_release_once():
    flags = ["--fraction=0.3", "--privacy=epsilon=3,clip=1", "--privacy-key=key"]
    with Study() as study:
        calm = simulated("calm", map(str, range(20)), 2, *flags)
        flags += ["--workers=0", "--out=out", "--clients=20", "--rounds=2"]
        run = study.start("run", "app.py", *flags, env=preloaded(KILL_AT_SYNC=1))
        run.ends(-signal.SIGKILL)
        assert kill_at_each_sync(run, "out", lambda: run.popen.poll() == 0) >= 10
    assert model_of() == calm and history("out") == history("calm")
    [budget] = report("out")["budgets"]
    [release] = budget["releases"]
    assert release["count"] == 2
    assert budget["epsilon_spent"] == pytest.approx(oracle(release["noise"], 0.3, 2), rel=0.01)
    assert "2 releases, with Poisson sampling at 0.3" in command("report", "out")
