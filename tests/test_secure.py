"""Secure aggregation in a simulation: the encoding, what a round may see, and what is refused."""

import json
import re
from fractions import Fraction

import exact
import numpy as np
import pytest
import redpoll
from helpers import DTYPES, FLOATS, ROOT, bits, command, f32, history, write
from private_runs import report, simulate
from redpoll import Secure, metrics


def secure_mean(old, rows, samples, secure=True, **settings):
    def train(model, ctx):
        return rows[ctx.index], samples[ctx.index]

    [r] = simulate(train, old, len(rows), secure=secure, **settings).rounds(1)
    return r


def encoded_mean(old, rows, samples, precision):
    """The mean that the documented words give, in rationals."""
    scale = 2**precision if old.dtype in FLOATS else 1

    def column(before, *after):
        pairs = zip(after, samples, strict=True)
        words = [round(n * (exact.exact(x) - exact.exact(before)) * scale) for x, n in pairs]
        return exact.exact(before) + Fraction(sum(words), scale * sum(samples))

    return [column(*xs) for xs in zip(old, *rows, strict=True)]


@pytest.mark.parametrize("precision", [28, 3])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_mean_is_that_of_exact_rationals(dtype, precision):
    rng = np.random.default_rng(0)
    low = -100 if dtype.kind in "fiV" else 0
    values = rng.uniform(low, 100, (5, 300)) * (rng.random((5, 300)) < 0.7)
    # Sixteenths make ties at a precision of 3.
    values[:, :100] = np.round(values[:, :100] * 16) / 16
    (old, *rows), samples = values.astype(dtype), [1, 3, 1000, 20_000]
    found = secure_mean(old, rows, samples, Secure(precision=precision)).model
    expected = encoded_mean(old, rows, samples, precision)
    if dtype == np.float64:
        # Its differences and its quotient are themselves rounded.
        assert found == pytest.approx([float(x) for x in expected], abs=2e-13, rel=0)
    else:
        assert found.dtype == dtype and (found == [exact.rounded(x, dtype) for x in expected]).all()
    true = [float(x) for x in encoded_mean(old, rows, samples, 200)]
    bound = 2.0 ** -(precision + 1) / np.mean(samples)
    assert np.abs(np.array(expected, float) - true).max() <= bound + 1e-13


def test_what_flower_gets_wrong():
    assert secure_mean(f32(0), [f32(20)] * 8, [1000] * 8).model == 20
    assert secure_mean(f32(0), [f32(1)] * 8, [20_000] * 8).model == 1


@pytest.mark.parametrize(("group", "clients"), [(4, 4), (5, 5), (6, 23)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_word_just_below_the_limit_is_exact_and_one_at_it_fails_its_site(group, clients, sign):
    limit, terms = 2**63 // group, Secure(min=3, group=group)
    below = np.nextafter(limit / 2**28, 0) * sign
    old = {"x": np.zeros(1), "n": np.zeros(1, np.int64)}
    rows = [{"x": np.array([below]), "n": np.array([sign * (limit - 1)])}] * clients
    found = secure_mean(old, rows, [1] * clients, terms).model
    assert found["x"] == pytest.approx(below, rel=3e-16) and found["n"] == sign * (limit - 1)
    past = {
        "x": np.array([np.nextafter(limit / 2**28, np.inf) * sign]),
        "n": np.array([sign * limit]),
    }
    for name, words in [("x", "tensor x .* precision=27 would fit"), ("n", "tensor n .* below")]:
        bad = [rows[0] | {name: past[name]}, *rows[1:]]
        r = secure_mean(old, bad, [1] * clients, terms, quorum=0.5)
        assert re.search(words, r.failures["0"]) and r.model["n"] == found["n"]
        assert r.model["x"] == pytest.approx(below, rel=3e-16)


def test_integers_near_their_ends_and_the_most_samples():
    old = np.array([2**64 - 1, 0, 2**63], np.uint64)
    rows = [old - np.array([k, 0, k], np.uint64) for k in (0, 1, 5)]
    samples = [2**51, 1, 2**51]
    assert secure_mean(old, rows, samples).model.tolist() == exact.mean(rows, samples).tolist()


def test_infinities_must_match_and_nan_is_refused():
    old = f32(-np.inf, 1)
    rows = [f32(-np.inf, 4)] * 3 + [f32(0, 4), f32(-np.inf, np.nan), f32(-np.inf, np.inf)]
    r = secure_mean(old, rows, [1] * 6, Secure(min=3), quorum=0.5)
    assert r.model.tolist() == [-np.inf, 4] and list(r.failures) == ["3", "4", "5"]
    assert "NaN" in r.failures["4"] and "infinitely" in r.failures["3"]


def test_sites_apply_max_samples():
    r = secure_mean(f32(0), [f32(0), f32(0), f32(3)], [10, 10, 10**9], max_samples=10)
    assert (r.model, r.samples) == (1, 30)


def noisy_train(model, ctx):
    rng = np.random.default_rng(ctx.seed)
    new = {name: (x + rng.normal(size=x.shape)).astype(x.dtype) for name, x in model.items()}
    extra = {"w": new["w"] - model["w"] + (0 if ctx.extra is None else ctx.extra["w"])}
    found = {"steps": ctx.index + 1, "loss": rng.random(), "sizes": metrics.Sum(ctx.index)}
    return redpoll.Update(new, 10 * ctx.index + 1, found, extra=extra)


MODEL = {"w": np.zeros(40, np.float32), "bn.running_mean": np.zeros(3, np.float32)}


@pytest.mark.parametrize(
    "strategy", ["fedavg", "fedprox", "fedavgm", "fedadam", "scaffold", "fednova"]
)
def test_a_strategy_that_needs_only_sums_gives_the_plain_result(strategy):
    settings = {"strategy": strategy, "fraction": 0.8}
    (*_, plain), (*_, secure) = (
        simulate(noisy_train, MODEL, 5, secure=x, **settings).rounds(3) for x in (False, True)
    )
    for name in MODEL:
        assert secure.model[name] == pytest.approx(plain.model[name], abs=2e-5)
    assert secure.metrics == pytest.approx(plain.metrics, rel=1e-14)
    assert (secure.clients, secure.samples) == (plain.clients, plain.samples)
    assert secure.distances == secure.client_metrics == {} and secure.pooled == plain.pooled


def describe(value, ctx):
    rng = np.random.default_rng(ctx.index)
    x, labels = rng.random(50), rng.integers(0, 2, 50)
    entries = {
        "count": 3 if ctx.index else np.int64(2**60),
        "mixed": 0.25 if ctx.index else True,
        "tiny": 1e-15 * ctx.index,
        "nested": [(None, labels[:4].astype(np.uint8)), {7: x[:3].astype(np.float32)}],
        "times": metrics.Moments(1.7e18 + 1e9 * x),
        "small": metrics.Moments(1e-7 * x),
        "sum": metrics.Sum(x[:2]),
        "ages": metrics.Histogram(100 * x, edges=range(0, 90, 10)),
        "kinds": metrics.Counts(labels, categories=[1, 0, 2]),
        "matrix": metrics.Confusion(labels, x > 0.5, 2),
        "auc": metrics.AUC(labels, x),
        "alive": metrics.Survival(10 * x, labels, edges=range(11)),
    }
    return dict(reversed(entries.items())) if ctx.index % 2 else entries


def test_a_querys_sum_is_the_plain_one():
    app = redpoll.App()
    app.query(describe)
    plain, found = (
        simulate(None, None, 4, app, secure=x).ask("describe").sum() for x in (False, True)
    )
    assert found.keys() == plain.keys()
    for name in ["count", "mixed", "ages", "kinds", "matrix", "auc", "alive"]:
        assert found[name] == plain[name] and type(found[name]) is type(plain[name])
    assert found["tiny"] == pytest.approx(6e-15, rel=1e-12)
    assert found["sum"].value == pytest.approx(plain["sum"].value, rel=1e-15)
    for name in ["times", "small"]:
        expected = pytest.approx((plain[name].mean, plain[name].std), rel=1e-9, abs=0)
        assert (found[name].mean, found[name].std) == expected
    (nothing, counts), floats = found["nested"]
    assert nothing is None and bits([counts]) == bits([plain["nested"][0][1]])
    assert floats[7].dtype == np.float32 and floats[7] == pytest.approx(plain["nested"][1][7])


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"a": 1, "b": 2}, "the names {a, b}, where the others have the names {a}"),
        ({"a": np.zeros(2)}, "float64 [2], where the others have a number"),
        ({"a": "text"}, 'its value["a"] is a string'),
        ({"a": float("nan")}, "takes finite numbers"),
        ({"a": 2**70}, "over 64 bits"),
        ({"a": metrics.Counts(["a rare illness"])}, "give it categories"),
    ],
)
def test_a_reply_that_cannot_be_added_fails_its_site(odd, words):
    app = redpoll.App()
    app.query(lambda _, ctx: {"a": 1} if ctx.index else odd, name="q")
    replies = simulate(None, None, 4, app, secure=True, quorum=0.75).ask("q")
    assert replies.sum() == {"a": 3} and words in replies.failures["0"]
    with pytest.raises(redpoll.RoundFailed, match="3 of 4 clients succeeded"):
        simulate(None, None, 4, app, secure=True).ask("q")


def test_a_metric_that_is_nan_somewhere_is_the_mean_of_the_rest(caplog):
    def train(model, ctx):
        return model, 2, {"loss": ctx.index or np.nan, "bytes": 1e15}

    [r] = simulate(train, f32(0), 3, secure=True).rounds(1)
    assert r.metrics == {"train.loss": 1.5, "train.bytes": 1e15} and "loss is NaN" in caplog.text


def test_sitting_out_counts_for_the_quorum_and_not_for_min(caplog):
    app = redpoll.App()
    app.evaluate(
        lambda model, ctx: redpoll.Score(1, {"a": 1}) if ctx.index < ctx.round + 1 else None
    )

    def train(model, ctx):
        return (model + 1, 1) if ctx.index < 5 - ctx.round else None

    rounds = simulate(train, f32(0), 5, app, secure=True).rounds(3)
    assert next(rounds).metrics == {} and "2 clients evaluated, which is below" in caplog.text
    second = next(rounds)
    assert (second.clients, second.metrics) == (["0", "1", "2"], {"evaluate.a": 1})
    with pytest.raises(
        redpoll.RoundFailed, match="2 clients have a reply for its sum, and min is 3"
    ):
        next(rounds)


def test_a_round_sees_only_sums():
    app, seen = redpoll.App(), []

    @redpoll.strategies.register("sees-the-mean")
    def own(model, updates, state, round):
        seen.extend((u.client, u.samples, u.model.tolist(), u.extra) for u in updates)
        return updates[0].model

    @app.round
    def play(model, server):
        replies = server.train(model)
        assert (list(replies), replies.samples, replies.sum()) == (["0", "1", "2"], 6, 3)
        for refused, words in [
            (lambda: replies["0"], "secure hides single replies"),
            (lambda: replies.aggregate("median"), "median needs each client's update, but secure"),
            (lambda: replies.aggregate("fednova"), "use it as the run's strategy"),
            (lambda: server.train(redpoll.Each({"0": model})), "Each gives .* secure"),
            (lambda: server.train(model, check=False), "check=False .* secure"),
        ]:
            with pytest.raises(redpoll.BadValue, match=words):
                refused()
        with pytest.raises(redpoll.RoundFailed, match="min is 3"):
            server.train(model, ["0", "1"])
        return replies.aggregate("sees-the-mean")

    def train(model, ctx):
        return redpoll.Update(model + ctx.index, 2, extra=1)

    run = simulate(train, f32(0), 3, app, secure=True)
    assert next(run.rounds(1)).model == 1 and seen == [("mean", 6, [1], 3)]
    with pytest.raises(redpoll.BadValue, match="cross_evaluate needs each client's model"):
        run.cross_evaluate()


@pytest.mark.parametrize(
    ("clients", "settings", "least"),
    [
        (3, {}, 3),
        (9, {}, 5),
        (100, {"fraction": 0.1}, 6),
        (1000, {}, 32),
        (9, {"secure": Secure(colluders=5)}, 7),
        (9, {"secure": Secure(min="all")}, 9),
        (10, {"quorum": 0.8, "privacy": redpoll.Privacy(clip=1, noise=1)}, 8),
    ],
)
def test_min_is_settled_at_the_start(clients, settings, least):
    run = simulate(lambda model, _: (model, 1), f32(0), clients, **{"secure": True} | settings)
    next(run.rounds(1))
    assert report(run.out)["secure"].startswith(f"min={least},")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"clients": 2}, "colluders=1 needs at least 3 sites in a sum, but a round picks 2"),
        ({"secure": Secure(min=6)}, "min is 6, but a round picks 5 of the roster's 5"),
        ({"secure": Secure(min=4), "fraction": 0.6}, "min is 4, but a round picks 3"),
        ({"secure": Secure(min=3, colluders=2)}, "min is 3, but colluders=2 needs at least 4"),
        ({"secure": Secure(min=4, group=4)}, "min is 4, but 5 clients are cut into lists"),
        ({"secure": Secure(min="all", group=4)}, "needs 5 sites, but group is 4"),
        ({"secure": Secure(group=0)}, "group must be from 2 to 1024"),
        ({"secure": Secure(precision=64)}, "precision must be at most 56"),
        ({"evaluate_fraction": 0.4}, "min is 3, but evaluate_fraction picks 2"),
    ],
)
def test_refusals_come_before_round_1(settings, words):
    app = redpoll.App()
    app.evaluate(print)
    with pytest.raises(redpoll.BadValue, match=words):
        simulate(print, f32(0), app=app, **{"clients": 5, "secure": True} | settings)


def test_a_resume_keeps_the_terms():
    def start(clients=5, **settings):
        return simulate(noisy_train, MODEL, clients, out="out", **settings)

    # A start that has opened nothing binds nobody.
    with pytest.raises(redpoll.RoundFailed):
        next(simulate(lambda *_: 1 / 0, MODEL, 5, out="out", secure=Secure(min=5)).rounds(1))
    next(start(secure=True).rounds(1))
    for other in [False, Secure(min=4), Secure(precision=20)]:
        with pytest.raises(redpoll.CannotResume, match=r"it has secure min=3,.* and is now given"):
            start(secure=other)
    assert next(start(9, secure=True).rounds(2)).number == 2
    assert history("out")[0]["settings"]["secure"] == report("out")["secure"]


def test_the_commands_take_the_terms_of_the_folder():
    write(
        "app.py",
        """
        import numpy as np, redpoll
        app = redpoll.App()
        app.init(lambda ctx: np.zeros(1))
        app.train(lambda model, ctx: (model + 1, 1))
        app.evaluate(lambda model, ctx: redpoll.Score(2, {"a": ctx.index}))
        app.query(lambda _, ctx: ctx.index, name="q")
        """,
    )
    flags = ["app.py", "--workers=0"]
    assert "secure min=3," in command("run", *flags, "--clients=3", "--rounds=1", "--secure")
    assert "--each needs each client's value" in command("ask", *flags, "q", "--each", status=1)
    printed = command("evaluate", *flags, "model.safetensors", "--json")
    scores = json.loads(printed[printed.index("{") :])
    assert (scores["metrics"], scores["client_metrics"], scores["samples"]) == ({"a": 1}, {}, 6)
    for flag, words in [("min=x", "min needs a count, or all"), ("mni=3", "has no option mni")]:
        assert words in command("ask", *flags, "q", f"--secure={flag}", status=2)


def combinations():
    """Each cell of the docs' table: the feature, the terms, and whether they go together."""
    page = (ROOT / "docs/privacy.md").read_text().partition("## What goes with what")[2]
    header, _, *rows = (
        row.split("|")[1:-1] for row in re.search(r"(^\|.*\n)+", page, re.M)[0].splitlines()
    )
    for feature, *cells in rows:
        for terms, cell in zip(header[1:], cells, strict=True):
            yield (
                re.search("`(.*?)`", feature)[1],
                terms.strip(" `"),
                cell.strip().startswith("yes"),
            )


def own_round(call):
    return {"round": lambda model, server: (call(model, server), model)[1]}


FEATURES = {
    **{name: {"strategy": name} for name in ["fedadam", "scaffold", "fednova", "median"]},
    "@app.round": own_round(lambda model, server: server.train(model).aggregate()),
    "replies.sum()": own_round(lambda model, server: server.train(model).sum()),
    "replies[client]": own_round(lambda model, server: server.train(model)["0"]),
    "server.ask": own_round(lambda model, server: server.ask("q").sum()),
    "clients=": own_round(lambda model, server: server.train(model, ["0", "1", "2"])),
    "Each": own_round(lambda model, server: server.train(redpoll.Each({"0": model}))),
    "check=False": own_round(lambda model, server: server.train(model, check=False)),
    "Online": {"clients": redpoll.Online(4)},
}
NOISE = redpoll.Privacy(noise=1, clip=1)
TERMS = {
    "secure": {"secure": True},
    "privacy": {"privacy": NOISE},
    "privacy` with lots": {"privacy": NOISE, "fraction": 0.9},
}


@pytest.mark.parametrize(("feature", "terms", "works"), list(combinations()))
def test_the_table_of_what_goes_with_what(feature, terms, works):
    app, settings = redpoll.App(), {"clients": 4} | FEATURES[feature] | TERMS[terms]
    app.query(lambda *_: 1, name="q")
    if "round" in settings:
        app.round(settings.pop("round"))
    if works:
        assert next(simulate(noisy_train, MODEL, app=app, **settings).rounds(1)).number == 1
    else:
        with pytest.raises(redpoll.BadValue, match=terms[:6]):
            next(simulate(noisy_train, MODEL, app=app, **settings).rounds(1))


def test_scaffold_takes_a_model_with_a_text_and_no_other_text_gets_out():
    def run(note, **settings):
        def train(model, ctx):
            model["net"]["w"] += ctx.index + ctx.extra["net"]["w"]
            change = {"net": {"w": np.full(2, ctx.index / 4)}, "kind": note, "rival": "tree"}
            return redpoll.Update(model, 1, extra=change)

        model = {"net": {"w": np.zeros(2)}, "kind": "linear", "rival": "tree"}
        *_, last = simulate(train, model, 3, strategy="scaffold", **settings).rounds(2)
        return last.model["net"]["w"].tolist(), last.model["kind"]

    assert run("linear", secure=True) == run("linear") == ([2.25, 2.25], "linear")
    for note in ("a patient's name", "tree"):
        with pytest.raises(redpoll.RoundFailed, match="not a number"):
            run(note, secure=True)
