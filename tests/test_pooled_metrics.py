"""`redpoll.metrics`: each pools to what NumPy, pandas or scikit-learn give on all the data."""

import itertools
import math
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import redpoll
import sklearn.metrics
from helpers import f32, history
from hypothesis import given
from hypothesis import strategies as st
from redpoll.metrics import AUC, Confusion, Counts, Histogram, Moments, Sum, Survival

RNG = np.random.default_rng(0)
TRUE = RNG.integers(2, size=900)
SCORES = 1 / (1 + np.exp(-RNG.normal(TRUE, 1)))
# One site has no rows, and one has a single row.
PARTS = [slice(0, 0), slice(0, 1), slice(1, 300), slice(300, None)]


def pooled(make, *columns):
    """The sum over the sites, which must be the same in any order."""
    sites = [make(*(column[part] for column in columns)) for part in PARTS]
    totals = [sum(order) for order in itertools.permutations(sites)]
    assert len({repr(total) for total in totals}) == 1
    assert pickle.loads(pickle.dumps(totals[0])) == totals[0]
    return totals[0]


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=20))
def test_a_sum_is_as_good_as_exact(numbers):
    assert sum(map(Sum, numbers)).value == pytest.approx(math.fsum(numbers), rel=1e-15, abs=1e-18)


def test_a_sum_of_arrays():
    total = Sum(np.eye(2)) + Sum([[1, 2], [3, 4]])
    assert total.value.tolist() == [[2, 2], [3, 5]] and float(total) == 12


def test_moments_equal_pandas():
    table = pd.DataFrame({"a": SCORES, "b": pd.array(TRUE, "Int64"), "c": 3.3, "d": np.nan})
    table.loc[::7, "a"], table.loc[::5, "b"] = np.nan, pd.NA
    found = pooled(Moments, table)
    assert found.columns == list("abcd") and found.count.tolist() == table.count().tolist()
    assert found.missing.tolist() == table.isna().sum().tolist()
    np.testing.assert_allclose(found.mean, table.mean().astype(float), rtol=1e-14)
    np.testing.assert_allclose(found.std, table.std().astype(float), rtol=1e-13, atol=1e-14)
    one = pooled(Moments, table["b"])
    assert (one.count, float(one)) == (720, pytest.approx(table["b"].mean()))


def test_timestamps_keep_their_spread():
    times = 1.8e9 + SCORES / 100
    exact = list(map(Fraction, times))
    mean = sum(exact) / 900
    expected = math.sqrt(sum((x - mean) ** 2 for x in exact) / 899)
    assert sum(Moments(times[part]) for part in PARTS).std == pytest.approx(expected, rel=1e-6)


def test_a_histogram_equals_numpys():
    values, edges = np.round(SCORES * 120 - 10), np.arange(0, 101, 2)
    values[:3] = [np.nan, 100, 0]
    found = pooled(lambda part: Histogram(part, edges), values)
    assert found.counts.tolist() == np.histogram(values[1:], edges)[0].tolist()
    assert (found.below, found.above, found.missing) == (sum(values < 0), sum(values > 100), 1)
    for q in (0.1, 0.5, 0.9):
        assert found.quantile(q) == pytest.approx(np.nanquantile(values, q), abs=2)
    assert float(found) == found.quantile(0.5) and found.quantile(1) == np.inf
    assert Histogram([1, 3, 3, 3], [0, 2, 4]).quantile(0.625) == 3
    assert Histogram([-1], [0, 1]).median == -np.inf and math.isnan(Histogram([], [0, 1]).median)


def test_counts_equal_pandas():
    labels = pd.Series([*"zzb", None, *"ab" * 448], dtype="string")
    found = pooled(Counts, labels)
    assert found.counts == labels.value_counts().to_dict() and list(found.counts) == list("abz")
    assert (found.missing, float(found)) == (1, 899)
    assert list(pooled(lambda x: Counts(x, ["z", "y", "b", "a"]), labels).counts) == list("zyba")
    # A column with a gap is read as floats at one site, and as integers at another.
    assert (Counts(np.array([1.0, np.nan])) + Counts([1, True])).counts == {1: 3}
    # One that has a letter at only one site is read as text there.
    numbers, texts = Counts([1, 1, 2]), Counts(["1", "X", "01"])
    assert (numbers + texts).counts == {2: 1, "01": 1, "1": 3, "X": 1}
    assert numbers + texts == texts + numbers and f"{numbers + texts:.1f}" == "6.0"


def test_a_confusion_matrix_equals_scikit_learns():
    true, predicted = TRUE * 2, (SCORES * 3).astype(int)
    found = pooled(lambda *two: Confusion(*two, 4), true, predicted)
    options = {"y_true": true, "y_pred": predicted, "labels": range(4)}
    assert found.matrix.tolist() == sklearn.metrics.confusion_matrix(**options).tolist()
    expected = sklearn.metrics.precision_recall_fscore_support(**options, zero_division=0)
    np.testing.assert_allclose([found.precision, found.recall, found.f1], expected[:3])
    assert float(found) == sklearn.metrics.accuracy_score(true, predicted)
    assert Confusion(["b"], ["a"], ["b", "a"]).matrix.tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize("bins", [1, 10, 4096])
def test_the_auc_is_within_its_error_of_scikit_learns(bins):
    found = pooled(lambda *two: AUC(*two, bins=bins), TRUE, SCORES)
    assert (
        abs(float(found) - sklearn.metrics.roc_auc_score(TRUE, SCORES)) <= found.error <= 1 / bins
    )
    binned = sklearn.metrics.roc_auc_score(TRUE, np.floor(SCORES * bins))
    assert found.area == pytest.approx(binned) == sklearn.metrics.auc(*found.curve)
    assert math.isnan(AUC([1], [1.0]).area)


def test_survival_equals_scipys():
    from scipy.stats import CensoredData, ecdf

    times, edges = np.ceil(SCORES * 30), np.arange(26)
    found = pooled(lambda *two: Survival(*two, edges), times, TRUE)
    expected = ecdf(CensoredData.right_censored(times, TRUE == 0)).sf.evaluate(edges)
    np.testing.assert_allclose(found.curve, expected)
    assert float(found) == edges[expected <= 0.5][0]
    assert Survival([0.2, 5], [1, 0], [1, 2]).curve.tolist() == [0.5, 0.5]
    assert Survival([1], [0], [1]).median == np.inf


def test_tensors_columns_and_masks_are_taken():
    import torch

    scores = torch.tensor([[0.25], [0.75]], dtype=torch.bfloat16, requires_grad=True)
    assert AUC(torch.tensor([False, True]), scores) == AUC((x for x in [0, 1]), [0.25, 0.75])
    assert Moments(np.ma.array([1, 2, 99], mask=[0, 0, 1])) == Moments([1, 2, None])
    assert Counts(pd.Series(["a"], dtype="category")) == Counts(np.array(["a"]))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("Sum('1')", "must be numbers"),
        ("Sum(pd.Series(['f', 'm', 'm']).value_counts())", "add rows by their position"),
        ("Moments(pd.DataFrame({'age': [1], 'sex': ['f']}))", "column sex must be numbers"),
        ("Histogram(pd.DataFrame({'age': [1], 'bmi': [2]}), [0, 9])", "one column"),
        ("Counts(pd.cut([1, 2], 2))", "not Interval: make it text"),
        ("AUC([0, 1], [0, None])", "a score is missing"),
        ("Moments(['n/a'])", "values must be numbers.*n/a"),
        ("Moments(np.array(['2026-01-01'], 'M8[D]'))", "real numbers"),
        ("Moments(np.ones((1, 1, 1)))", "a list or a table"),
        ("Histogram([1], [0])", "from 2 to"),
        ("Histogram([1], [0, 2, 2])", "each above the one before"),
        ("Histogram([1], 10)", "edges must be a list"),
        ("Histogram([1], [0, 2]).quantile(50)", "from 0 to 1"),
        ("Counts([0.5])", "text or a whole number"),
        ("Counts('abc')", "not one text"),
        ("Counts(['x'], ['y'])", '"x" is not in the categories'),
        ("Confusion([0, 2], [0, 0], 2)", "2 is not in the classes"),
        ("Confusion([0], [0, 0], 2)", "equally long, not 1 and 2"),
        ("Confusion([0], [[0.2, 0.8]], 2)", "predicted must be a list, or one column"),
        ("Confusion([0], [0], 10**9)", "from 1 to 4096 classes"),
        ("AUC([0, 2], [0, 1])", "true must be 0 or 1"),
        ("AUC([0, 1], [-3, 1])", "sigmoid"),
        ("AUC([0], [0], bins=2**40)", "from 1 to 16777216 bins"),
        ("Survival([np.nan], [1], [1])", "times must be 0 or more"),
        ("Survival([1], [2], [1])", "events must be 0 or 1"),
        ("Sum(1) + Counts([])", "of the kind Counts, expected Sum"),
        ("AUC([], [], 2) + AUC([], [], 3)", "has 3 bins, expected 2"),
        (
            "sum(Moments(pd.DataFrame(columns=list(x))) for x in ('ab', 'ba'))",
            "column b, expected a",
        ),
    ],
)
def test_bad_input(code, message):
    with pytest.raises(redpoll.BadValue, match=message):
        eval(code)


def play(report, **settings):
    app = redpoll.App()
    app.train(lambda model, ctx: (model, 1, report(ctx.index)))
    app.evaluate(lambda model, ctx: redpoll.Score(ctx.index + 1, report(ctx.index)))
    app.test(lambda model, ctx: report(3))
    [r] = redpoll.Run(app, 4, model=f32(0), runner=redpoll.LocalRunner(0), **settings).rounds(1)
    assert not r.failures and len(r.clients) == 4
    return r


def test_a_round_has_the_headline_and_the_whole(caplog):
    def report(index):
        return {"auc": AUC(TRUE[PARTS[index]], SCORES[PARTS[index]], bins=8)}

    r, whole = play(report, out="out", keep_best="evaluate.auc:max"), AUC(TRUE, SCORES, bins=8)
    assert r.pooled == {"train.auc": whole, "evaluate.auc": whole, "test.auc": report(3)["auc"]}
    assert r.metrics == {name: float(metric) for name, metric in r.pooled.items()}
    assert r.client_metrics["2"]["train.auc"] == report(2)["auc"].area
    [line] = history("out")
    assert sum(line["pooled"]["evaluate.auc"]["positives"]) == TRUE.sum()
    assert str(line).count("positives") == 3 and not caplog.text
    assert redpoll.load("out/best.safetensors")


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        (Sum([1, 1]), "metric n has shape [2], expected []"),
        (Sum(np.nan), "metric n holds a NaN"),
        (Counts([1]), "metric n is of the kind Counts, expected Sum"),
        (5, "metric n is a number"),
        ({"redpoll.metrics": "Sum", "sums": 1}, "a damaged Sum"),
        (Sum(np.ones(1000)), "max_reply allows"),
    ],
)
def test_a_metric_that_does_not_pool_is_left_out_with_a_warning(odd, why, caplog):
    r = play(lambda index: {"n": Sum(1) if index else odd, "loss": index}, max_reply=5000)
    assert (r.metrics["train.n"], r.metrics["train.loss"]) == (3, 1.5)
    assert "metrics from the train of client 0 are left out" in caplog.text and why in caplog.text


def test_one_pooled_metric_does_not_displace_the_others_numbers(caplog):
    r = play(lambda index: {"n": index or Sum(100)})
    assert r.metrics["train.n"] == 2 and "train.n" not in r.pooled
    assert "of client 0 are left out: metric n pools, where others' is a number" in caplog.text


@pytest.mark.parametrize("shape", [[300_000], [10_000] + [1] * 30])
def test_the_history_has_only_the_headline_of_a_huge_metric(shape, caplog):
    r = play(lambda index: {"huge": Sum(np.ones(shape)), "small": Sum(1)}, out="out")
    [line] = history("out")
    assert list(line["pooled"]) == ["evaluate.small", "test.small", "train.small"]
    assert line["metrics"]["train.huge"] == r.pooled["train.huge"].value.sum() == 4 * shape[0]
    assert "only the headline of train.huge" in caplog.text


def test_large_labels_stay_exact():
    assert Counts(np.uint64([2**62 + 1, 2**62])).counts == {2**62: 1, 2**62 + 1: 1}
    with pytest.raises(redpoll.BadValue, match="below 2"):
        Counts(np.uint64([2**63]))


def test_counts_keep_shared_categories_in_order_and_sort_any_others():
    given = Counts([], ["b", "a"])
    assert list((given + given).counts) == ["b", "a"]
    assert list((given + Counts([7]) + given).counts) == [7, "a", "b"]


def test_aggregate_pools_them_too():
    updates = [(f32(1), samples, {"n": Counts(["a"]), "loss": 1}) for samples in (1, 9)]
    assert redpoll.aggregate(updates).metrics == {"n": Counts(["a", "a"]), "loss": 1}
    with pytest.raises(redpoll.BadUpdate, match="update 2 is refused\n  metric n is of the kind"):
        redpoll.aggregate([*updates, (f32(1), 1, {"n": Sum(1)})])
