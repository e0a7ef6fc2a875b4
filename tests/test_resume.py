"""Runs that are stopped, killed or mixed up."""

import os
import random
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import redpoll
from helpers import REDPOLL, command, f32, history, python, started, write
from redpoll import Run
from test_run import INLINE, app_of, noisy


def files(out):
    varying = ("time", "seconds", "timeline", "first_calls", "run")
    lines = [{k: v for k, v in line.items() if k not in varying} for line in history(out)]
    return lines, [Path(out, f"{name}.safetensors").read_bytes() for name in ("model", "best")]


@pytest.mark.parametrize(
    "strategy",
    [
        "fedavg",
        "fedavgm",
        "fedadam",
        "fedyogi",
        "fedadagrad",
        "median",
        "trimmed-mean",
        "krum",
        "bulyan:faulty=1",
    ],
)
def test_a_run_in_pieces_ends_on_the_same_bits(strategy):
    app = app_of(setup=lambda ctx: 1, train=noisy, test=lambda model, ctx: {"w": model["w"][0]})
    for out, lasts in {"whole": [6], "pieces": [1, 4, 2, 6]}.items():
        for last in lasts:
            settings = {"strategy": strategy, "keep_best": "test.w:min", "fraction": 0.7}
            list(Run(app, 10, out=out, runner=INLINE, **settings).rounds(last))
    assert files("pieces") == files("whole")


APP = """
    import numpy as np, redpoll
    app = redpoll.App()
    app.init(lambda ctx: {"w": np.random.randn(300_000).astype("f4"), "n": np.array(0)})
    app.test(lambda model, ctx: {"w": model["w"][0]})

    @app.train
    def train(model, ctx):
        ctx.state["drift"] = ctx.state.get("drift", 0) + np.random.randn(1).astype("f4")
        return {"w": model["w"] * 0.9 + ctx.state["drift"], "n": model["n"] + 1}, ctx.index + 1
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_kill_9_at_any_moment(workers):
    run = ["run", write("app.py", APP), "--clients=6", "--fraction=0.5", "--workers", workers]
    run += ["--strategy=fedadam", "--keep-best=test.w:max"]
    chance = random.Random(0)
    for _ in range(40):
        with started(
            [*REDPOLL, *run, "--rounds=100000", "--out=killed"], stdout=subprocess.PIPE
        ) as process:
            if chance.random() < 0.2:
                time.sleep(chance.uniform(0, 0.5))
            else:
                assert any(line.startswith(b"round") for line in process.stdout)
                time.sleep(chance.uniform(0, 0.06))
    last = Path("killed/rounds.jsonl").read_text().count("\n") + 3
    for out in ("killed", "calm"):
        command(*run, f"--rounds={last}", "--out", out)
    assert files("killed") == files("calm")
    assert sorted(p.relative_to("killed") for p in Path("killed").rglob("*")) == sorted(
        p.relative_to("calm") for p in Path("calm").rglob("*")
    )


def test_a_torn_history_and_a_lost_model_file_are_mended():
    list(Run(app_of(), 2, out="out", runner=INLINE).rounds(3))
    whole, model = history("out"), Path("out/model.safetensors").read_bytes()
    os.truncate("out/rounds.jsonl", os.path.getsize("out/rounds.jsonl") - 20)
    os.remove("out/model.safetensors")
    assert Run(app_of(), 2, out="out").round == 3
    assert (history("out"), Path("out/model.safetensors").read_bytes()) == (whole, model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": 1}, "its seed is 0, not 1"),
        ({"strategy": "median"}, "its strategy is fedavg, not median"),
        ({"model": {"w": f32(0, 0)}}, "another layout\n  tensor w has shape"),
    ],
)
def test_a_resume_that_cannot_match(settings, message):
    list(Run(app_of(), 2, out="out", runner=INLINE).rounds(1))
    with pytest.raises(redpoll.CannotResume, match=message):
        Run(app_of(), 2, out="out", **settings)
    assert Run(app_of(), 2, out="out").round == 1


def test_other_changes_are_recorded():
    list(Run(app_of(), 2, out="out", runner=INLINE).rounds(1))
    list(Run(app_of(), 4, quorum=0.5, out="out", runner=INLINE).rounds(2))
    assert history("out")[1]["changes"] == {
        "clients": {"from": 2, "to": 4},
        "quorum": {"from": 1, "to": 0.5},
    }


@pytest.mark.parametrize("name", ["checkpoint", "model-2", "strategy-2"])
def test_a_damaged_file_is_noticed(name):
    list(Run(app_of(), 2, strategy="fedadam", out="out", runner=INLINE).rounds(2))
    path = Path("out/resume", name)
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(redpoll.Error, match="damaged"):
        Run(app_of(), 2, strategy="fedadam", out="out")


def test_somebody_elses_model_is_not_overwritten():
    Path("model.safetensors").write_text("precious")
    with pytest.raises(redpoll.CannotResume, match="would overwrite"):
        Run(app_of(), 2, out=".")
    assert Path("model.safetensors").read_text() == "precious"


def test_two_runs_in_one_folder():
    first, second = (Run(app_of(), 2, out="out", runner=INLINE) for _ in range(2))
    for _ in first.rounds(2):
        with pytest.raises(redpoll.RunError, match="another run is using"):
            list(second.rounds(5))
    assert [r.number for r in second.rounds(3)] == [3]


def test_a_full_disk_leaves_the_last_round():
    printed = python("""
        import numpy as np, redpoll, resource
        app = redpoll.App()
        app.train(lambda model, ctx: (model + 1, 1))
        run = redpoll.Run(app, 2, model=np.zeros(50_000), out="out", runner=redpoll.LocalRunner(0))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        try:
            for r in run.rounds(2):
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        except OSError:
            print(run.round, redpoll.load("out/model.safetensors")["0"].mean())
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        print([float(r.model.mean()) for r in run.rounds(3)])
    """)
    assert printed == "1 1.0\n[2.0, 3.0]\n"


def rounds_in(out):
    return [line["round"] for line in history(out)]


@pytest.mark.parametrize("is_live", [False, True], ids=["stopped", "live"])
@pytest.mark.parametrize(
    ("harm", "left", "warning"),
    [
        (lambda lines: [*lines, "\n", " \r\n"], [1, 2, 3, 4], None),
        (lambda lines: [line[:-1] + "\r\n" for line in lines], [1, 2, 3, 4], None),
        (lambda lines: [*lines, "\n", lines[-1], "\n"], [1, 2, 3, 4], None),
        (lambda lines: [lines[0], lines[1][:30]], [1, 4], "has lost 2 rounds, from 2 to 3"),
        (None, [4], "has lost 3 rounds, from 1 to 3"),
        (lambda lines: [*lines, "a note\n"], [1, 2, 3, 4], "is kept as .*rounds.1.jsonl"),
    ],
    ids=["blank", "CRLF", "twice", "cut", "deleted", "foreign"],
)
def test_a_history_is_repaired_or_its_gaps_are_named(harm, left, warning, is_live, caplog):
    def play():
        return Run(app_of(), 2, out="out", runner=INLINE).rounds(5)

    rounds, path = play(), Path("out/rounds.jsonl")
    # A run that has stopped still has its last round's line, in the checkpoint.
    assert [next(rounds).number for _ in range(3 if is_live else 4)][-1] >= 3
    if not is_live:
        rounds.close()
    lines = path.read_text().splitlines(keepends=True)
    path.unlink()
    if harm:
        path.write_bytes("".join(harm(lines)).encode())
    list(rounds if is_live else play())
    assert rounds_in("out") == [*left, 5]
    assert len(re.findall(warning or ".", caplog.text)) == bool(warning)


@pytest.mark.parametrize(
    ("harm", "left"),
    [
        (lambda a, b, c: ["\ufeff", a, b, c], [1, 2, 3, 4]),
        (lambda a, b, c: [a, b[:80], "\n", c], [1, 3, 4]),
        (lambda a, b, c: [a, "\0\0", b, c], [1, 3, 4]),
        (lambda a, b, c: [a[:-1], b, c], [3, 4]),
    ],
    ids=["byte-order mark", "cut", "zeros", "joined"],
)
def test_an_earlier_line_that_is_damaged_is_set_aside(harm, left, caplog):
    list(Run(app_of(), 2, out="out", runner=INLINE).rounds(3))
    path = Path("out/rounds.jsonl")
    path.write_text("".join(harm(*path.read_text().splitlines(keepends=True))))
    run = Run(app_of(), 2, out="out", runner=INLINE)
    list(run.rounds(4))
    assert [row["round"] for row in run.history] == left
    assert ("damaged" in caplog.text) == Path("out/rounds.1.jsonl").exists() == (len(left) < 4)


def test_the_best_model_of_an_earlier_goal_is_kept(caplog):
    def play(last, goal):
        app = app_of(test=lambda model, ctx: {"round": ctx.round})
        list(Run(app, 2, keep_best=goal, out="out", runner=INLINE).rounds(last))
        return Path("out/best.safetensors").read_bytes()

    first = play(2, "test.round:min")
    assert play(4, "test.round:max") != first == Path("out/best.1.safetensors").read_bytes()
    assert caplog.text.count("keep_best has changed, and counts from round") == 1


def test_a_history_that_is_ahead_of_the_checkpoint_is_cut_back_and_kept(caplog):
    list(Run(app_of(), 2, out="out", runner=INLINE).rounds(2))
    shutil.copytree("out", "torn")
    list(Run(app_of(), 2, out="out", runner=INLINE).rounds(4))
    shutil.copy("out/rounds.jsonl", "torn")
    list(Run(app_of(), 2, out="torn", runner=INLINE).rounds(3))
    assert rounds_in("torn") == [1, 2, 3] and "while the run was playing" in caplog.text
    assert Path("torn/rounds.1.jsonl").read_text() == Path("out/rounds.jsonl").read_text()


def test_a_best_model_is_brought_back_or_its_loss_is_named(caplog):
    def play(last):
        app = app_of(test=lambda model, ctx: {"round": ctx.round})
        list(Run(app, 2, keep_best="test.round:min", out="out", runner=INLINE).rounds(last))
        return Path("out/best.safetensors").read_bytes()

    first = play(3)
    os.remove("out/best.safetensors")
    assert play(3) == first and not caplog.text
    shutil.copy("out/model.safetensors", "out/best.safetensors")
    assert play(4) == Path("out/model.safetensors").read_bytes()
    assert "the model of round 1, is lost or damaged" in caplog.text


def test_other_settings_are_named(caplog):
    def play(last, **settings):
        run = Run(app_of(), 2, out="out", runner=INLINE, **settings)
        for _ in run.rounds(last):
            run.config["assigned"] = run.round

    play(2, config={"lr": 0.1}), play(2, config={"lr": 0.1})
    assert not caplog.text
    play(3, config={"lr": 0.2})
    assert "after round 2 with other settings: config.lr was 0.1 and is now 0.2" in caplog.text
    play(3, config={"lr": 0.5}, fraction=0.5)
    assert "fraction was 1.0 and is now 0.5, config.lr was 0.2 and is now 0.5" in caplog.text
    flags = ["run", write("app.py", APP), "--clients=1", "--rounds=1"]
    command(*flags)
    assert "warning: the run in" in command(*flags, "--config=lr=2")


def test_a_first_model_that_is_not_used_is_named(caplog):
    for first in (1, 1):
        list(Run(app_of(), 2, model={"w": f32(first)}, out="out", runner=INLINE).rounds(2))
    Run(app_of(), 2, out="out")
    assert not caplog.text
    Run(app_of(), 2, model={"w": f32(2)}, out="out")
    assert "the given model is not used" in caplog.text and "began with another" in caplog.text


@pytest.mark.parametrize("name", ["fraction", "strategy", "seed", "deadline", "model", "clients"])
def test_a_setting_cannot_be_assigned(name):
    run = Run(app_of(), 2)
    with pytest.raises(AttributeError, match=f"{name} can't be assigned: make a new Run"):
        setattr(run, name, 0.5)
    run.label = "an attribute of the user's own"
