"""Masks and noise at real sites: every runner's bits, lost sites, and a site's own terms."""

import json
import re
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from helpers import command, history
from private_runs import oracle, report, write_peers
from runners import Deployment
from syncs import set_trap, trapped_worker, wait_until_stopped
from wire import Peer

pytestmark = pytest.mark.slow

APP = """
    import os
    import numpy as np, redpoll

    app = redpoll.App()
    app.init(lambda ctx: {"w": np.zeros(20_000, np.float32), "n": np.array(0)})
    app.query(lambda _, ctx: {"rounds": len(ctx.state), "one": np.ones(2)}, name="count")
    app.evaluate(lambda model, ctx: redpoll.Score(ctx.index + 1, {"w": float(model["w"][0])}))

    @app.train
    def train(model, ctx):
        print("training", flush=True)
        if ctx.client == ctx.config.get("raises") and ctx.round == 2:
            raise KeyError("a patient's name")
        if ctx.client == ctx.config.get("crashes") and ctx.round == 2:
            os._exit(1)
        ctx.state[ctx.round] = 1
        step = np.random.default_rng(ctx.seed).normal(size=20_000) * len(ctx.state)
        step *= 1e9 if ctx.client == ctx.config.get("overflows") else 1
        new = {"w": (model["w"] + step).astype("f4"), "n": model["n"] + ctx.index}
        return redpoll.Update(new, 10 + ctx.index, {"loss": ctx.index}, extra={"w": new["w"]})
"""


def simulated(out, names, rounds, *flags):
    clients = f"--clients={','.join(names)}"
    command("run", "app.py", "--workers=0", f"--out={out}", clients, f"--rounds={rounds}", *flags)
    return Path(out, "model.safetensors").read_bytes()


def model_of(out="out"):
    return Path(out, "model.safetensors").read_bytes()


@pytest.fixture(scope="module", params=["local", "dask", "store", "fleet"])
def deployment(request, tmp_path_factory):
    with Deployment(request.param, tmp_path_factory.mktemp(request.param), APP) as deployment:
        yield deployment


def test_each_runner_gives_the_bits_of_the_simulation(deployment):
    noise = {"privacy": redpoll.Privacy(noise=1, clip=5), "privacy_key": "key"}
    for name, settings in {
        "out": {"secure": True, "strategy": "scaffold", "fraction": 0.8},
        "lists": {"secure": redpoll.Secure(min=2, colluders=0, group=3)},
        "lots": noise | {"fraction": 0.6, "config": {"raises": "1"}},
    }.items():
        if deployment.kind == "fleet" and name != "out":
            deployment.runner, listening = redpoll.FleetRunner(deployment.admin), deployment.runner
            deployment.callback(lambda kept=listening: kept)
        for last in (1, 3):
            run = deployment.new_run(5, out=name, **settings)
            *_, found = run.rounds(last)
            if "secure" in settings:
                assert run.ask("count").sum()["one"].tolist() == [5, 5]
        calm = redpoll.Run(deployment.app, 5, runner=redpoll.LocalRunner(0), **settings)
        *_, expected = calm.rounds(3)
        assert model_of(name) == model_of(calm.out)
        for field in ("metrics", "samples", "clients", "epsilon", "failures"):
            assert getattr(found, field) == getattr(expected, field)


class Study(Fleet):
    """A run with a manager of its own, and workers that can be stopped before any message."""

    def __init__(self, names="abcd"):
        super().__init__(app=APP)
        self.names, self.workers = list(names), {}

    def play(self, *flags, rounds=1, **options):
        clients = f"--clients={','.join(self.names)}"
        return self.run(clients, f"--rounds={rounds}", *flags, **options)

    def add(self, names, *flags):
        for name in names:
            audit, options = trapped_worker(name)
            self.workers[name] = self.worker(name, audit, *flags, waits=False, **options)

    def lose(self, name):
        return wait_until_stopped(self.workers[name]).kill()


def audit_of(name):
    return [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()]


def messages_of(name):
    kinds = (line["message"] for line in audit_of(name))
    return [kind for kind in kinds if kind in ("train", "evaluate", "query", "mask", "open")]


def test_a_site_lost_in_masking_costs_the_others_an_upload_and_no_training():
    with Study() as study:
        run = study.play("--secure", "--quorum=0.75", "--evaluate-every=0")
        set_trap("d", "mask")
        study.add("abcd")
        study.lose("d")
        assert "client d: in masking: its worker is not there" in run.ends(0)
        assert messages_of("a") == ["train", "mask", "mask", "open"]
    assert model_of() == simulated("calm", "abc", 1, "--secure")
    assert history("out")[0]["clients"] == ["a", "b", "c"]


def test_below_min_the_round_fails_and_a_resume_trains_nobody_again():
    with Study() as study:
        flags = ["--secure=min=4", "--quorum=0.5", "--deadline=3", "--evaluate-every=0"]
        run = study.play(*flags)
        set_trap("d", "mask")
        study.add("abcd")
        lost = study.lose("d")
        assert "its sum has only 3 of the 4 sites that min asks for" in run.ends(1)
        assert "open" not in messages_of("a")
        lost.start(), run.start().ends(0)
        assert study.workers["a"].log.count("training") == 1 and "training" not in lost.log
    assert model_of() == simulated("calm", "abcd", 1, "--secure")


def test_a_site_lost_in_opening_is_waited_for_until_the_round_is_abandoned():
    with Study() as study:
        flags = ["--secure", "--quorum=0.75", "--deadline=1", "--evaluate-every=0"]
        set_trap("d", "open")
        run = study.play(*flags[:2], *flags[3:])
        study.add("abcd")
        study.lose("d")
        run.says("(?s)waits for the sites that must open.*--abandon-round.*client d: in opening")
        run.kill()
        # Neither a deadline nor another config moves it on.
        again = study.play(*flags, "--config=other=1")
        again.says("waits for the sites that must open")
        again.kill()
        assert "now makes another call" in study.play(*flags, "--max-samples=1").ends(1)
        assert "round 1 is abandoned" in study.play(*flags[:2], *flags[3:], "--abandon-round").ends(
            0
        )
        tickets = [x["content"]["ticket"] for x in audit_of("a") if x["message"] == "train"]
        assert [ticket["claims"]["call"]["number"] for ticket in tickets] == [1, 2]
    assert model_of() == simulated("calm", "abc", 1, "--secure")


def test_a_list_that_cannot_open_is_left_out_if_the_quorum_allows():
    with Study("abcd") as study:
        terms = "--secure=min=2,colluders=0,group=3"
        run = study.play(terms, "--quorum=0.5", "--evaluate-every=0")
        set_trap("d", "open")
        study.add("abcd")
        study.lose("d")
        assert "client c: its list has lost other sites" in run.ends(0)
        assert messages_of("a") == ["train", "mask", "open"]
    assert model_of() == simulated("calm", "ab", 1, terms)


def test_an_overflow_fails_its_site_and_only_its_own_log_says_more():
    with Study() as study:
        run = study.play("--secure", "--quorum=0.75", "--config=overflows=d")
        study.add("abcd")
        assert "client d: train raised ReplyDoesNotFitTheSum" in run.ends(0)
        assert "precision=" not in run.log.partition("despite")[2]
        study.workers["d"].says(r"tensor w .* precision=\d+ would fit")


def with_one_key(names):
    """Gives these workers one new ledger and privacy key, which is also in the file `key`."""
    with Fleet(app=APP) as fleet:
        Path("nobody").touch()
        fleet.start("worker", "app.py", "--store=none", "--dir=new", "--peers=nobody").says("join")
    for name in names:
        Path(".redpoll", name).mkdir(parents=True, exist_ok=True)
        for file in ("ledger", "privacy.key"):
            shutil.copy(Path("new", file), Path(".redpoll", name))
    shutil.copy("new/privacy.key", "key")


@pytest.mark.parametrize("flags", [["--secure"], []], ids=["secure", "local"])
def test_sites_noise_has_the_simulations_bits_and_hides_their_failures(flags):
    terms = [*flags, f"--privacy=noise=2,clip=1,metrics.loss=0:5{'' if flags else ',local=true'}"]
    terms += ["--config=raises=a", "--config=crashes=b"]
    with_one_key("abc")
    write_peers("abc")
    with Study("abc") as study:
        run = study.play(*terms, rounds=3)
        study.add("abc", "--peers=peers.txt", "--budget=epsilon=4", "--send-tracebacks")
        assert not re.search("patient|crash|despite", run.ends(0))
        assert "a patient's name" in study.workers["a"].log
        answers = [x for name in "abc" for x in audit_of(name) if x["message"] == "train"]
        assert (
            len(answers) == 9 and len({(x["bytes"], x["content"]["saved"]) for x in answers}) == 1
        )
        [budget] = report(".redpoll/a")["budgets"]
        assert budget["epsilon_spent"] == pytest.approx(oracle(2, 1, 3), rel=1e-4)
        assert report(".redpoll/a")["without_noise"] == []
        assert ("other sites" in budget["trusted"]) == bool(flags)
        # The run has no budget of its own, and the sites' ledgers span all runs.
        assert "BudgetSpent: this release would take epsilon to 4.377" in study.play(
            *terms, rounds=4
        ).ends(1)
        shutil.copytree("out/manager", "other/manager")
        study.play(*terms, out="other").says(
            "worker a is turned away: this release would take epsilon"
        )
    command(
        "run", "app.py", "--out=calm", "--clients=a,b,c", "--rounds=3", "--privacy-key=key", *terms
    )
    assert model_of() == model_of("calm")
    assert history("out") == history("calm")


@pytest.mark.parametrize("way", ["fleet", "store"])
def test_a_worker_that_demands_more_is_turned_away_and_both_sides_hear_why(way):
    write_peers("abc")
    peers, dp = "--peers=peers.txt", "--privacy=noise=5,clip=1"
    cases = [
        ([], [peers, "--require-secure"], "demands secure min=3,.* has neither secure nor privacy"),
        (
            ["--secure=min=2,colluders=0"],
            [peers, "--require-secure=min=all"],
            "min=3,.* has secure min=2",
        ),
        (["--secure=precision=20"], [peers, "--require-secure"], "precision=28, .*precision=20"),
        ([dp], ["--budget=epsilon=8"], "epsilon=8.* leaves the noise to the coordinator"),
        (["--secure"], ["--budget=epsilon=8"], "epsilon=8.* adds no noise"),
        ([dp, "--secure"], ["--budget=epsilon=8"], "trusts only with --peers"),
        ([dp + ",local=true"], ["--budget=epsilon=0.1"], "epsilon to 0.7.* budget is epsilon=0.1"),
    ]
    with Fleet(app=APP) as fleet:
        for number, (terms, demands, words) in enumerate(cases if way == "fleet" else cases[:1]):
            flags = ["--clients=a,b,c", "--rounds=1", *terms]
            if way == "fleet":
                run = fleet.run(*flags, out=f"out{number}")
                worker = fleet.worker("a", *demands, waits=False)
            else:
                run = fleet.start("run", "app.py", "--store=store", *flags)
                worker = fleet.start("worker", "app.py", "--store=store", "--name=a", *demands)
            assert (
                re.search(f"turned away: .*{words}", worker.ends(1))
                and "training" not in worker.log
            )
            run.says(f"worker a is turned away: .*{words}")
            run.kill()


def test_a_worker_that_is_too_old_is_never_called():
    with Fleet(app=APP) as fleet:
        run = fleet.run("--clients=a,b,old", "--rounds=1", "--secure")
        with Peer(fleet, fleet.join) as peer:
            summonses = peer.join("old")
            run.says("worker old is turned away: the run needs privacy, which its Redpoll lacks")
            summonses.cancel()


def test_min_all_with_peers_and_what_it_refuses():
    lines = write_peers(["a", "b", "c d"])
    # As Notepad saves it, and without the site's own line.
    Path("notepad.txt").write_text("# sites\n" + "\n ".join(lines[1:]), "utf-16", newline="\r\n")
    with Study(["a", "b", "c d"]) as study:
        run = study.play("--secure=min=all", rounds=2)
        study.add(["b", "c d"], "--peers=peers.txt", "--require-secure=min=all")
        study.add("a", "--peers=notepad.txt", "--require-secure=min=all")
        run.ends(0)
        keys = dict(line.replace("%20", " ").rsplit(maxsplit=1) for line in lines)
        assert report("out")["peers"] == report(".redpoll/a")["peers"] == keys
        assert report(".redpoll/a")["secure"].startswith("min=all,")
        assert report(".redpoll/a")["without_noise"] == [
            "scores of evaluate, in sums",
            "updates, in sums",
        ]
        # With one site's state rolled back, two sums would differ by that site alone.
        assert "ctx.state of other rounds" in study.play(
            "--secure=min=all", "--reset-state=a", rounds=3
        ).ends(1)
        run = study.play(
            "--secure=min=all", "--reset-state=*", "--abandon-round", "--interval=2", rounds=9
        )
        with pytest.raises(redpoll.AccessDenied, match="train"):
            study.connect().request("a").listdir()
        run.says("round 3/9")
    for path in Path(".redpoll/a").rglob("*"):
        if path.is_file() and path.name != "redpoll.lock" and "scratch" not in str(path):
            assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_a_key_that_has_changed_since_it_was_pinned_is_refused():
    with Study("abc") as study:
        run = study.play("--secure")
        study.add("abc")
        run.ends(0)
        study.workers["c"].kill()
        Path(".redpoll/c/signing.key").unlink()
        Path(".redpoll/c/pinned-peers.txt").unlink()
        study.workers["c"].start()
        assert "the ticket of c has another key than before" in study.play(
            "--secure", rounds=2
        ).ends(1)
        for name in "ab":
            pinned = Path(f".redpoll/{name}/pinned-peers.txt")
            pinned.write_text(re.sub(r"(?m)^c .*", "", pinned.read_text()))
        study.play("--secure", rounds=2).ends(0)


def test_a_workers_damaged_files_and_flags_are_refused():
    with_one_key("a")
    [own, other] = write_peers("ab")

    def refusal(*flags, peers=None):
        Path("peers.txt").write_text(peers or "")
        return command("worker", "app.py", "--store=store", "--name=a", *flags, status=1)

    for peers, words in [
        (other + "c\n", "peers.txt: line 2: it is not NAME ed25519:KEY"),
        (other[:-3], "line 1: the key of b is not 64 hexadecimal digits"),
        (other.strip() + own, "line 1: it has two keys"),
        (other + "b" + own[1:], "line 2: b has two different keys"),
        (other + "c" + other[1:], "b and c have the same key"),
        ("a" + other[1:], "it gives a another key than"),
    ]:
        assert words in refusal("--peers=peers.txt", peers=peers)
    assert "--require-secure needs --peers" in refusal("--require-secure")
    assert "needs 3 sites in a sum, but --peers has 2" in refusal(
        "--peers=peers.txt", "--require-secure", peers=other
    )
    for name, words in [
        ("signing.key", "damaged"),
        ("privacy.key", "damaged"),
        ("ledger", "damaged"),
    ]:
        path = Path(".redpoll/a", name)
        whole = path.read_bytes()
        path.write_bytes(bytes([whole[0] ^ 1]) + whole[1:])
        assert re.search(f"{name}: .*{words}", refusal())
        path.write_bytes(whole)
    with Fleet(app=APP) as fleet:
        flags = ["--store=store", "--name=a", "--budget=epsilon=2"]
        fleet.start("worker", "app.py", *flags).says("joined")
    assert "has the budget epsilon=2,delta=1e-5,unit=client: give --budget again" in refusal()
    Path(".redpoll/a/ledger").unlink()
    assert "ledger: it is missing" in refusal("--budget=epsilon=8")
    assert "ledger: it is missing" in command("report", ".redpoll/a", status=1)


def test_a_roster_of_whoever_is_online_and_a_restored_backup():
    with Study("abc") as study:
        run = study.run("--clients=3+", "--rounds=1", "--secure")
        study.add("abc")
        run.ends(0)
        command("backup", "out", "backup")
        study.run("--clients=3+", "--rounds=3", "--secure").ends(0)
        # The sites have opened round 3 of the original, and serve its copy all the same.
        study.run("--clients=3+", "--rounds=3", "--secure", out="backup").ends(0)
    assert model_of() == model_of("backup") == simulated("calm", "abc", 3, "--secure")


def test_a_site_masks_its_mean_and_has_its_own_clients_mask_theirs():
    with Study("abs") as study:
        run = study.play("--secure", rounds=2)
        study.add("ab")
        flags = ["--store=inner", "--clients=x,y,z", "--secure", "--out=site", "--name=s"]
        site = study.start("run", "app.py", f"--join={study.join}", *flags)
        for name in "xyz":
            study.start("worker", "app.py", "--store=inner", f"--name={name}")
        run.ends(0), site.ends(0)
    assert [x["samples"] for x in history("out")] == [10 + 11 + 33] * 2
    assert np.std(redpoll.load("out/model.safetensors")["w"]) > 0.5
    assert report("site")["without_noise"] == report(".redpoll/x")["without_noise"]
    assert report("site")["peers"].keys() == set("abs") and report(".redpoll/x")[
        "peers"
    ].keys() == set("xyz")
