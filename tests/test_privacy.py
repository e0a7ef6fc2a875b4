"""Differential privacy for whole clients, simulated: the mechanism, the outputs and the ledger."""

import contextlib
import hashlib
import os
import re
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import bits, command, f32, history, python, write
from private_runs import oracle, report, simulate
from redpoll import Privacy, Secure
from scipy.stats import beta, kstest

MODES = {
    "central": {},
    "lots": {"fraction": 0.5},
    "secure": {"secure": Secure(min=6, colluders=2)},
    "local": {},
}


def private_run(train, model, clients, mode, privacy, **settings):
    """Its key is fixed, so that the tests of distributions are seeded."""
    Path("key").write_bytes(bytes(range(32)))
    settings = {"privacy_key": "key"} | MODES[mode] | settings
    privacy = replace(privacy, local=mode == "local")
    return simulate(train, model, clients, privacy=privacy, **settings)


@pytest.mark.parametrize(
    ("mode", "deviation"),
    [("central", 1 / 8), ("lots", 1 / 4), ("secure", (8 / 4) ** 0.5 / 8), ("local", 8**0.5 / 8)],
)
def test_the_noise_has_the_promised_size_and_is_new_in_each_round(mode, deviation):
    run = private_run(lambda m, _: (m, 1), np.zeros(50_000), 8, mode, Privacy(noise=3, clip=0.5))
    first, second = (r.model for r in run.rounds(2))
    for step in (first, second - first):
        assert kstest(step / (3 * 0.5 * deviation), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(first, second - first)[0, 1]) < 0.02


@pytest.mark.parametrize("mode", ["central", "secure", "local"])
def test_updates_are_clipped_and_weigh_equally_and_buffers_stay(mode, caplog):
    old = {"a": f32(1, -np.inf), "b": np.ones(1), "n": np.array(5), "bn.running_var": f32(1)}

    def train(model, ctx):
        size = [100, 0.1][ctx.index % 2]
        new = {"a": model["a"] + f32(3 * size, 0), "b": model["b"] - 4 * size}
        new |= {"n": model["n"] + 9, "bn.running_var": f32(7)}
        return new, 1 + 1000 * ctx.index, {"loss": [2, 50][ctx.index % 2], "secret": 1}

    privacy = Privacy(noise=0.001, clip=2 / 0.95**0.5, metrics={"loss": (0, 10)})
    [r] = private_run(train, old, 8, mode, privacy).rounds(1)
    length = (privacy.clip + 0.5) / 2
    assert r.model["a"].tolist() == pytest.approx([1 + 0.6 * length, -np.inf], abs=0.005)
    assert r.model["b"] == pytest.approx(1 - 0.8 * length, abs=0.005)
    assert (r.model["n"], r.model["bn.running_var"]) == (5, 1) and "Batch norm" in caplog.text
    assert r.metrics == pytest.approx({"train.loss": 6}, abs=0.05)


def test_declared_metrics_and_the_automatic_clip_are_paid_for_by_the_models_share():
    privacy = Privacy(noise=0.4, clip="auto", metrics={"a": (0, 2), "b": (5, 7)})
    run = private_run(lambda m, _: (m, 1), np.zeros(200_000), 8, "central", privacy)
    assert next(run.rounds(1)).model.std() == pytest.approx(0.4 * 0.1 / 0.9**0.5 / 8, rel=0.005)
    found = [r.metrics["train.a"] for r in private_run(
        lambda m, _: (m, 1), f32(0), 8, "central", replace(privacy, clip=1)
    ).rounds(300)]  # fmt: skip
    assert np.std(found) == pytest.approx(0.4 / 0.025**0.5 / 8, rel=0.15)


def test_the_automatic_clip_finds_the_median_and_is_resumed():
    def start(out):
        def train(model, ctx):
            return model + f32(0.02 * (ctx.index + 1)), 1

        return private_run(train, f32(0), 49, "central", Privacy(noise=0.5, clip="auto"), out=out)

    *_, whole = start("whole").rounds(80)
    for last in (7, 80):
        *_, resumed = start("resumed").rounds(last)
    assert report("whole")["budgets"][0]["clip"] == pytest.approx(0.5, abs=0.05)
    assert bits([whole.model]) == bits([resumed.model])


def test_noise_comes_from_the_key_and_never_from_the_seed():
    def model(**settings):
        run = simulate(
            lambda m, _: (m, 1), np.zeros(4), 3, privacy=Privacy(noise=1, clip=1), **settings
        )
        return next(run.rounds(1)).model.tolist()

    assert model(privacy_key="new") == model(privacy_key="new") != model(privacy_key="other")
    assert model(out="out") != model()
    assert (
        model(privacy_key="out/resume/privacy.key")
        == redpoll.load("out/model.safetensors")["0"].tolist()
    )
    for path in ["new", "out/resume/privacy.key", "out/resume/ledger", "out/resume"]:
        assert not stat.S_IMODE(os.stat(path).st_mode) & 0o077


def test_each_call_draws_its_own_lots():
    app, drawn = redpoll.App(), [set()]
    app.round(
        lambda model, server: [(server.train(model), drawn.append(set())) for _ in "ab"] and model
    )

    def train(model, ctx):
        drawn[-1].add(ctx.index)

    [r] = private_run(train, f32(0), 1000, "lots", Privacy(noise=1, clip=1), app=app).rounds(1)
    assert [len(drawn[0]), len(drawn[0] & drawn[1])] == pytest.approx([500, 250], abs=50)
    assert r.epsilon == pytest.approx(oracle(1, 0.5, 2), rel=0.002)


def test_with_lots_the_quorum_plays_no_part_and_each_client_is_tried_again():
    app, tries = redpoll.App(), {}

    @app.duration
    def duration(ctx):
        tries[ctx.index] = tries.get(ctx.index, 0) + 1
        return 1 if ctx.index % 2 and tries[ctx.index] == 2 else None

    privacy = Privacy(noise=0.001, clip=1)
    settings = {"app": app, "retries": 1, "quorum": 0.01}
    [r] = private_run(lambda m, _: (m + 1, 1), f32(0), 40, "lots", privacy, **settings).rounds(1)
    assert set(tries.values()) == {2} and r.clock is None
    assert r.model == pytest.approx(sum(index % 2 for index in tries) / 20, abs=1e-3)


def crash():
    raise KeyError("a patient's name")


ZEROS = {
    "raises": lambda model: crash(),
    "sits out": lambda model: None,
    "NaN": lambda model: (model + np.nan, 1),
    "another layout": lambda model: (np.zeros(99), 1),
    "other samples and metrics": lambda model: redpoll.Update(model, 77, {"n": 3}, extra=[1]),
}


def outputs(odd, mode, out, **settings):
    """All that a run shows to its hooks and its readers."""
    app, seen = redpoll.App(), []

    @app.round
    def play(model, server):
        replies = server.train(model)
        seen.append((replies.failures, replies.metrics, repr(replies), repr(server.last)))
        for refused in (len, list, lambda x: x.samples, lambda x: x.sum(), lambda x: x["0"]):
            with pytest.raises(redpoll.BadValue, match="privacy withholds"):
                refused(replies)
        seen.append(Path(out, "resume/scratch/status").read_text())
        return replies.aggregate()

    def train(model, ctx):
        return odd(model) if ctx.index == 0 else (model + 1, 1, {"loss": 1})

    privacy = Privacy(noise=1, clip=1, metrics={"loss": (0, 4)})
    run = private_run(train, np.zeros(3), 8, mode, privacy, app=app, out=out, **settings)
    seen += [{**vars(r), "_model": r.model.tolist()} for r in run.rounds(4)]
    files = {path.name: path.read_bytes() for path in Path(out).iterdir() if path.is_file()}
    return seen, files, run.history, report(out)


@pytest.mark.parametrize("mode", MODES)
def test_a_client_that_fails_cannot_be_told_from_one_that_changes_nothing(mode, caplog):
    calm = outputs(lambda model: (model, 1), mode, "calm")
    for name, odd in ZEROS.items():
        assert outputs(odd, mode, name) == calm, name
    assert "a patient's name" in caplog.text
    line = history("calm")[-1]
    assert line.keys() == {"format", "round", "model_sha256", "epsilon", "metrics"}
    assert line["model_sha256"] == hashlib.sha256(calm[1]["model.safetensors"]).hexdigest()
    assert calm[2][-1].keys() == {"round", "epsilon", "train.loss"}


def test_other_lots_change_nothing_but_the_noised_numbers():
    def without_numbers(found):
        return re.sub(
            r"-?\d+\.\d+(e-?\d+)?|[0-9a-f]{64}", "", repr((found[0], found[1]["rounds.jsonl"]))
        )

    Path("other").write_bytes(bytes(32))
    one, other = (outputs(crash, "lots", f"{x}-out", privacy_key=x) for x in ("key", "other"))
    assert one != other and without_numbers(one) == without_numbers(other) and one[3] == other[3]


def empirical_epsilon(scores, is_member, delta=1e-5):
    """The lower bound, at 99% confidence, of the best threshold test of a few."""
    best = 0
    for threshold in np.quantile(scores, np.linspace(0.5, 0.99, 8)):
        hits, false = ((scores[which] > threshold).sum() for which in (is_member, ~is_member))
        low = beta.ppf(0.01 / 16, max(hits, 1), is_member.sum() - hits + 1)
        high = beta.ppf(1 - 0.01 / 16, false + 1, (~is_member).sum() - false)
        best = max(best, np.log(max(low - delta, 1e-9) / high))
    return best


@pytest.mark.parametrize("mode", ["central", "lots", "secure"])
def test_an_audit_with_canaries_stays_under_epsilon_unless_the_noise_is_removed_or_reused(mode):
    # Andrew et al. 2024: each canary sends a random direction of its own, or else a zero update.
    rng, count = np.random.default_rng(0), 400
    directions = np.zeros((count, 4 * count))
    for index in range(count):
        directions[index, 4 * index : 4 * index + 4] = rng.normal(size=4)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    is_member = rng.random(count) < 0.5

    def steps(privacy, members):
        def train(model, ctx):
            return model + 50 * directions[ctx.index] * members[ctx.index] * (ctx.round > 1), 1

        secure = Secure(min=count, group=count) if mode == "secure" else None
        settings = {"secure": secure, "privacy_key": "key"}
        first, second = private_run(
            train, np.zeros(4 * count), count, mode, privacy, **settings
        ).rounds(2)
        return first.model, second.model - first.model, second.epsilon

    def audited(seen):
        return empirical_epsilon(directions @ seen, is_member)

    privacy = Privacy(epsilon=1.5, rounds=2, clip=1)
    noise, step, epsilon = steps(privacy, is_member)
    assert audited(step) < epsilon <= 1.5
    assert audited(steps(Privacy(noise=0.001, clip=1), is_member)[1]) > epsilon
    # Round 1 has only noise, and so has a run with this key and no members. If either's noise
    # were used again, a difference would show the canaries.
    same_noise, without_members, _ = steps(privacy, np.zeros(count))
    assert (same_noise == noise).all()
    assert audited(step - noise) < epsilon and audited(step - without_members) < epsilon


def start(out="out", clients=20, app=None, privacy=None, **settings):
    privacy = privacy or Privacy(epsilon=2, rounds=3, clip=1)
    return simulate(lambda m, _: (m, 1), f32(0), clients, app, out=out, privacy=privacy, **settings)


def test_the_budget_stops_the_run_before_the_release_that_would_exceed_it():
    run = start(fraction=0.3)
    spent = [r.epsilon for r in run.rounds(3)]
    [budget] = report("out")["budgets"]
    z = budget["releases"][0]["noise"]
    assert spent == pytest.approx([oracle(z, 0.3, n) for n in (1, 2, 3)], rel=0.002)
    assert 1.97 < spent[-1] == budget["epsilon_spent"] <= 2 == budget["epsilon_allowed"]
    for stopped in (run, start(fraction=0.3, privacy=Privacy(epsilon=2, clip=1))):
        with pytest.raises(redpoll.BudgetSpent, match=r"release 4 .* the budget is 2"):
            next(stopped.rounds(9))
    assert report("out")["budgets"] == [budget] and [x["epsilon"] for x in run.history] == spent
    assert float(python(budget["dp_accounting"])) == pytest.approx(spent[-1], rel=0.002)
    text = command("report", "out")
    for words in ["unit       client", "the coordinator", "spent of 2", "Poisson sampling at 0.3"]:
        assert words in text


@pytest.mark.parametrize("mode", MODES)
def test_a_result_that_a_hook_has_seen_is_charged_once_and_served_again(mode):
    app, seen, trained = redpoll.App(), [], []

    @app.round
    def play(model, server):
        seen.append(server.train(model).aggregate())
        if len(seen) in (1, 3, 4):
            raise KeyError("the round is never committed")
        return seen[-1]

    def train(model, ctx):
        trained.append(ctx.config["rate"])
        ctx.state["rounds"] = [*ctx.state.get("rounds", []), ctx.round]
        assert ctx.state["rounds"] == sorted(set(ctx.state["rounds"]))
        # It would give another update, were it asked again.
        return model + len(trained) / 100, 1

    def play_to(last, rate, **settings):
        privacy, config = Privacy(noise=1, clip=1), {"rate": rate}
        run = private_run(
            train, f32(0), 8, mode, privacy, app=app, out="out", config=config, **settings
        )
        with contextlib.suppress(KeyError):
            list(run.rounds(last))
        return report("out")["budgets"][0]["releases"][0]["count"]

    assert play_to(1, rate=1) == 1 and play_to(1, rate=2) == 1
    assert seen[0] == seen[1] and set(trained) == {1}
    assert play_to(2, rate=2) == 2 and trained[-1] == 2
    assert play_to(2, rate=2, abandon_round=True) == 3 and seen[3] != seen[2]
    assert play_to(2, rate=2) == 3 and seen[4] == seen[3]
    assert history("out")[-1]["epsilon"] == pytest.approx(
        oracle(1, 0.5 if mode == "lots" else 1, 3), 0.002
    )


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[20] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda at: (at / "ledger").unlink(), "ledger: it is missing"),
        (
            lambda at: [(at / x).unlink() for x in ("ledger", "privacy.key")],
            "ledger: it is missing",
        ),
        (lambda at: flip_a_byte(at / "ledger"), "ledger: .* damaged"),
        (lambda at: shutil.copy("old-ledger", at / "ledger"), "older than the checkpoint"),
        (lambda at: (at / "privacy.key").unlink(), "privacy.key: it is missing"),
        (lambda at: flip_a_byte(at / "privacy.key"), "privacy.key: it is damaged"),
        (lambda at: (at / "privacy.key").write_bytes(b""), "privacy.key: .* this file has 0"),
    ],
)
def test_a_lost_or_damaged_ledger_or_key_is_refused(damage, words):
    for r in start().rounds(2):
        if r.number == 1:
            shutil.copy("out/resume/ledger", "old-ledger")
    damage(Path("out/resume"))
    with pytest.raises(redpoll.BadFile, match=words):
        start()


def test_a_copy_keeps_what_has_been_spent_and_has_new_noise_unless_it_is_given_the_key(caplog):
    list(start(privacy_key="key").rounds(2))
    command("backup", "out", "copy"), command("backup", "out", "repeat")
    (original,), (repeat,) = start().rounds(3), start("repeat", privacy_key="key").rounds(3)
    (copy,) = start("copy").rounds(3)
    assert caplog.text.count("moved or copied") == 1
    assert original.epsilon == repeat.epsilon == copy.epsilon
    assert original.model == repeat.model != copy.model
    with pytest.raises(redpoll.BadFile, match=r"not the key that the run in .* began with"):
        start(privacy_key="another")


def test_terms_that_differ_on_a_resume():
    next(start().rounds(1))
    given = Privacy(epsilon=2, rounds=3, clip=1)
    changes = [{"epsilon": 3}, {"delta": 1e-4}, {"clip": 2}, {"rounds": 4}, {"local": True}]
    others = [{"privacy": replace(given, **change)} for change in changes]
    for settings in [*others, {"fraction": 0.5}, {"secure": True}]:
        with pytest.raises(redpoll.CannotResume, match=r"it has privacy epsilon=2,.* is now given"):
            start(**settings)
    with pytest.raises(redpoll.CannotResume, match="is now given neither secure nor privacy"):
        simulate(print, f32(0), 20, out="out")


@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        ({"epsilon": 0, "rounds": 1}, {}, "epsilon must be a finite number above 0"),
        ({"noise": 1, "delta": 1}, {}, "delta must be"),
        ({}, {}, "needs epsilon or noise"),
        ({"epsilon": 1}, {}, "needs rounds"),
        ({"epsilon": 1, "noise": 1}, {}, "can't pay for one round: .* 4.37.*budget is 1"),
        ({"noise": 1, "clip": 0}, {}, "clip must be"),
        ({"noise": 1.1, "clip": "auto"}, {}, "clip=auto needs 22 clients .* picks 20"),
        ({"noise": 1, "metrics": {"a": (1, 1)}}, {}, "metric a needs a finite range"),
        ({"noise": 1}, {"keep_best": "train.loss:min"}, "keep_best is train.loss:min, but privacy"),
    ],
)
def test_refusals_come_before_round_1(options, settings, words):
    with pytest.raises(redpoll.BadValue, match=words):
        start(privacy=Privacy(**{"clip": 1} | options), **settings)


def test_the_command_calibrates_for_its_rounds_and_keeps_that():
    write(
        "app.py",
        """
        import numpy as np, redpoll
        app = redpoll.App()
        app.init(lambda ctx: np.zeros(1))
        app.train(lambda model, ctx: (model, 1, {"loss": 1}))
        app.evaluate(lambda model, ctx: 1 / 0)
        app.test(lambda model, ctx: {"size": 3})
        """,
    )
    flags = ["run", "app.py", "--workers=0", "--clients=9"]
    terms = "--privacy=epsilon=8, delta=1e-5, clip=1, metrics.loss=0:2"
    first = command(*flags, "--rounds=2", terms)
    assert re.search(r"round 2/2  epsilon 7.9\d+  test.size 3.0000  train.loss \S+\n", first)
    assert "evaluate is not called" in first and "noise multiplier is 0.849" in first
    assert "the privacy budget is spent" in command(*flags, "--rounds=3", terms, status=1)
    assert "privacy needs clip" in command(*flags, "--rounds=3", "--privacy=epsilon=8", status=2)
    assert "give them to each `redpoll worker`" in command(
        *flags, "--rounds=3", "--budget=epsilon=1", status=1
    )


def test_a_declared_metric_that_train_does_not_give_is_warned_of(caplog):
    privacy = Privacy(noise=1, clip=1, metrics={"los": (0, 10)})
    next(simulate(lambda m, _: (m, 1, {"loss": 1}), f32(0), 5, privacy=privacy).rounds(1))
    assert "train gives no metric los, which privacy declares" in caplog.text
