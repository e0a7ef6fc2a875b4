"""What an earlier release stored opens whole, and goes on to the bits that this one gives."""

import gzip
import json
import shutil
import time
import zlib
from pathlib import Path

import pytest
import redpoll
from fleets import Fleet, token_of
from helpers import ROOT, bits, command, history, started, wait_until
from private_runs import oracle, report
from samples import fleet, lines, make, private, scaffold, sites, stores, study


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests/samples").glob("v*")))
def sample(request):
    return Path(shutil.copytree(ROOT / "tests/samples" / request.param, "sample"))


def test_a_run(sample):
    assert make.play(sample / "run", 0).round == 3
    assert bits(make.play(sample / "run", 6).model) == bits(make.play("new", 6).model)
    for old, new in zip(history(sample / "run"), history("new"), strict=True):
        # The old run records its app in the first round that this release plays.
        keys = old.keys() - {"format", "time", "seconds", "timeline", "first_calls", "run", "app"}
        assert all(new[key] == old[key] for key in keys)
    assert bits(redpoll.load(sample / "run/best.safetensors")) == bits(
        redpoll.load("new/best.safetensors")
    )


def test_a_snapshot(sample):
    old = redpoll.Aggregator.restore((sample / "snapshot").read_bytes()).aggregate()
    assert (old.samples, old.metrics) == (2, {"loss": 0.5})
    assert bits(old.model) == bits(make.aggregator().aggregate().model)


def test_a_strategys_state(sample):
    assert make.step(sample / "strategy-state", sample)["w"] == pytest.approx(1.9)


def test_a_directory_store(sample):
    assert repr(redpoll.Mapper(stores.NAME, sample / "store").all_gather()) == repr(stores.VALUES)


def test_a_redis_store(sample, server):
    for words in json.loads(gzip.decompress((sample / "redis.json.gz").read_bytes())):
        server.client.execute_command(*(word.encode("latin-1") for word in words))
    mapper = redpoll.Mapper(stores.NAME, server.url)
    assert repr(mapper.all_gather()) == repr(stores.VALUES)
    mapper.clear()
    assert server.footprint() == (0, 0)


def test_a_step_of_all_reduce(sample):
    stores.revive(sample / "step", time.time() + 60)
    mapper = redpoll.Mapper("step", sample / "step")
    assert mapper.all_reduce([10], peers=2, step=0, timeout=0) == [3]
    assert mapper.all_reduce([10], peers=2, step=1) == [11]


def test_a_worker_answers_a_call_as_it_did(sample):
    [reply] = sample.glob("round/*/train_replies-*/*.value")
    expected = stores.content(reply)
    for path in [reply, *sample.glob("round/*/train_workers-*/*.value")]:
        path.unlink()
    stores.revive(sample / "round", time.time())
    with started(stores.worker(sample / "round", "dir")):
        wait_until(reply.exists)
    assert stores.content(reply) == expected


@pytest.mark.slow
def test_a_manager_and_a_worker_go_on_from_their_folders(sample):
    frames = json.loads((sample / "fleet/frames.json").read_text())
    admin = (sample / "fleet/manager/admin.url").read_text()
    with Fleet(sample / "fleet", fleet.APP) as old:
        old.start_manager()
        assert token_of(old.admin) in admin and old.admin.read_text()[-65:] == admin[-65:]
        assert "token of its own" in old.worker("a", waits=False).ends(1)
        way = f"--via=127.0.0.1:{old.port}"
        assert "belongs to another" in old.worker("a", way, url="a.url", waits=False).ends(1)
        old.worker("a", "--dir=worker", "--audit=new.jsonl", "--kind=pi", way, url="a.url")
        assert fleet.ask(old, bytes.fromhex(frames["call"])).hex() == frames["answer"]
    audits = [(sample / "fleet" / name).read_text() for name in ("audit.jsonl", "new.jsonl")]
    then, now = (json.loads(text.splitlines()[-1]) for text in audits)
    assert all(now[key] == then[key] for key in then.keys() - {"format", "time"})


def test_a_run_takes_a_workers_answer(sample):
    frames = json.loads((sample / "fleet/frames.json").read_text())
    with Fleet(app=fleet.APP) as new:
        fleet.pose_as_a(new, bytes.fromhex(frames["answer"]))
    assert redpoll.load("out/model.safetensors")["w"].tolist() == [5, 5]


@pytest.mark.parametrize(
    ("version", "out"), [("v1-caeea8e", "out"), ("v2", "out"), ("v2", "backup")]
)
@pytest.mark.slow
def test_a_run_on_real_workers_goes_on_to_the_bits_of_its_own_release(version, out):
    shutil.copytree(ROOT / "tests/samples" / version / "study", "study")
    if out == "backup":
        shutil.rmtree("study/out"), shutil.move("study/backup", "study/out")
    with Fleet("study", study.APP) as old:
        assert study.play(old, 6) == Path("study/round-6.safetensors").read_bytes()
    assert [line["round"] for line in history("study/out")] == [1, 2, 3, 4, 5, 6]


def test_a_later_version_asks_for_an_upgrade():
    body = make.aggregator().snapshot()[:-4].replace(b"version\x03\x01", b"version\x03\x63")
    with pytest.raises(redpoll.BadValue, match=r"version 99.*upgrade"):
        redpoll.Aggregator.restore(body + zlib.crc32(body).to_bytes(4, "little"))


def test_a_run_with_a_round_of_its_own():
    sample = Path(shutil.copytree(ROOT / "tests/samples/server-v1", "sample"))
    old, new = (scaffold.play(out, 4) for out in (sample / "run", "new"))
    assert bits([old.model]) == bits([new.model]) and old.config == {"count": 4, "total": 10}
    assert [x["metrics"] for x in history(old.out)] == [x["metrics"] for x in history("new")]
    assert redpoll.load(sample / "value/model.safetensors") == scaffold.value()
    restored = redpoll.Aggregator.restore((sample / "snapshot").read_bytes())
    assert restored.snapshot() == scaffold.aggregator().snapshot()
    assert restored.aggregate().metrics == {"n": redpoll.metrics.Sum(3)}


@pytest.mark.slow
@pytest.mark.parametrize("name", private.TERMS)
def test_a_secure_round_goes_on_from_its_ledgers_and_journals(name):
    shutil.copytree(ROOT / "tests/samples/privacy-v1" / name, "study")
    with Fleet("study", private.APP) as old:
        private.play(old, name, 3)
    assert not Path("study/trained.log").exists()
    models = (redpoll.load(f"study/{x}.safetensors") for x in ("out/model", "round-3"))
    assert bits(next(models)) == bits(next(models))
    with Fleet("study", private.APP) as old:
        private.play(old, name, 4)
    assert Path("study/trained.log").read_text() == "4 4 4 "
    if name == "secure":
        assert redpoll.load("study/out/model.safetensors")["w"].tolist() == [20, 20]
        return
    expected = [oracle(4, 1, rounds) for rounds in (1, 2, 3, 4)]
    assert [x["epsilon"] for x in history("study/out")] == pytest.approx(expected, rel=0.001)
    for folder in ("out", "a", "c"):
        [budget] = report(f"study/{folder}")["budgets"]
        assert budget["releases"] == [{"noise": 4, "rate": 1, "count": 4}]


def test_an_asynchronous_run_goes_on_with_its_calls_and_its_feedback():
    sample = Path(shutil.copytree(ROOT / "tests/samples/lines-v1", "sample"))
    assert lines.play(sample / "run", 0).round == 3
    expected = bits(redpoll.load(sample / "round-8.safetensors"))
    assert bits(lines.play(sample / "run", 8).model) == bits(lines.play("new", 8).model) == expected


def test_a_run_that_has_only_its_first_id_starts():
    Path("out/resume").mkdir(parents=True)
    shutil.copy(ROOT / "tests/samples/privacy-v1/first-id", "out/resume")
    assert bits(make.play("out", 2).model) == bits(make.play("new", 2).model)


@pytest.mark.slow
def test_a_study_goes_on_from_its_approvals_its_kept_rounds_and_its_counts(monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/samples/sites-v1", "study"))
    found = json.loads(command("report", "out", "--json", "--audit=a.jsonl", "--audit=b.jsonl"))
    assert [audit["matched_rounds"] for audit in found["audits"]] == [[1, 2, 3]] * 2
    assert json.loads(command("report", "a", "--json"))["runs"][0]["delivered"]["round"] == 3
    with Fleet(app=sites.APP) as old:
        sites.start(old, "--rounds=4", "--fork=out:2", out="fork").ends(0)
        refusal = old.start("run", "app.py", *sites.RUN, "--store=store", "-o=out", "--rounds=5")
        assert "round 5 failed" in refusal.ends(1) and "--max-rounds 4" in refusal.log
    for out in ("out", "fork"):
        assert redpoll.load(f"{out}/model.safetensors")["w"].tolist() == [20, 20]


def test_nested_models_state_dicts_and_an_export():
    from samples import forms
    from test_nested import spelt

    sample = Path(shutil.copytree(ROOT / "tests/samples/forms-v1", "sample"))
    for name in forms.FILES:
        assert spelt(redpoll.load(sample / name, framework="numpy")) == spelt(forms.nested())
    assert spelt(redpoll.Mapper("forms", sample / "store").get("a")) == spelt(forms.value())
    # The record says that the export is up to date.
    (sample / "run/export/round").write_text("as it was")
    assert forms.play(sample / "run", 2).round == 2
    assert (sample / "run/export/round").read_text() == "as it was"
    redpoll.save(forms.play(sample / "run", 3).model, "tied.pt")
    first, second, _ = sorted(redpoll.load("tied.pt").items())
    assert first[1].unique().tolist() == second[1].unique().tolist() == [6]
    assert (sample / "run/export/round").read_text() == "3"


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["transformers", "lightning"])
def test_an_adapter_goes_on_with_its_optimiser_and_its_epoch(adapter):
    import torch
    from samples import adapted

    shutil.copytree(ROOT / "tests/samples/adapted-v1" / adapter, "old")
    [resumed], [*_, expected] = (adapted.play(adapter, out, 3) for out in ("old", "new"))
    torch.testing.assert_close(resumed.model, expected.model)
    assert resumed.samples == expected.samples


@pytest.mark.slow
@pytest.mark.parametrize("name", ["snapshot", "replay"])
def test_a_flower_server_goes_on_from_its_state(name, capfd):
    from flower_runs import under_redpoll, warnings
    from samples import adapted

    def play(out):
        config = adapted.FLOWER_CONFIGS[name]
        flags = ["--clients=3", "--rounds=4", f"--out={out}", f"--config={config}"]
        printed = under_redpoll(capfd, "run", adapted.FLOWER_PROJECT, *flags)
        return printed, json.loads(Path("result.json").read_text())

    shutil.copytree(ROOT / "tests/samples/adapted-v1" / name, "old")
    (printed, resumed), (_, expected) = play("old"), play("new")
    assert "going on after round 2" in printed and not warnings(printed)
    assert resumed == {key: pytest.approx(value, rel=1e-5) for key, value in expected.items()}


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["transformers", "lightning"])
def test_an_adapter_refuses_a_state_that_it_would_misread(adapter):
    from adapters import called, first_model
    from samples import adapted

    app = getattr(redpoll.compat, adapter).app(adapted.MAKERS[adapter])
    for saved, advice in [
        ({"adapter": adapter, "version": 2}, "upgrade"),
        ({"step": 5}, "--reset-state"),
        ("the user's own", "--reset-state"),
    ]:
        for hook in ("train", "evaluate"):
            with pytest.raises(redpoll.BadValue, match=advice):
                called(app, hook, first_model(app), state={"trainer": saved})
