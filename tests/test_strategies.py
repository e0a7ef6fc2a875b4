"""The built-in strategies, against exact arithmetic and known values."""

import exact
import numpy as np
import pytest
import redpoll
from helpers import DTYPES, FLOATS, bits, every_dtype, f32
from hypothesis import given, settings
from hypothesis import strategies as st
from redpoll import _native, strategies

OPTIMISERS = ["fedavgm", "fedadam", "fedyogi", "fedadagrad", "diloco"]
ALL = ["fedavg", "fedprox", *OPTIMISERS, "median", "trimmed-mean", "krum", "bulyan"]
# These two need more than a model from their clients, and have test_drift_strategies.py.
NAMES = [*ALL[:7], "scaffold", "fednova", *ALL[7:]]


def rounds(aggregator, *models):
    results = []
    for model in models:
        aggregator.contribute("a", model, 1)
        results.append(aggregator.aggregate().model)
    return results


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), count=st.integers(7, 12))
def test_against_exact_arithmetic(dtype, seed, count):
    # Sums of these values are exact in float64, and they have many ties.
    rng = np.random.default_rng(seed)
    values = rng.integers(
        0 if dtype.kind in "ub" else -50, 2 if dtype.kind == "b" else 50, (count, 9)
    )
    rows = list((values / 8 if dtype in FLOATS else values).astype(dtype))
    samples = rng.integers(1, 1000, count).tolist()
    expected = {
        "fedavg": exact.mean(rows, samples),
        "median": exact.median(rows),
        "trimmed-mean": exact.trimmed(rows, count // 5),
        "trimmed-mean:trim=0.4": exact.trimmed(rows, 2 * count // 5),
        "krum:faulty=2": exact.krum(rows, samples, 2, 1),
        "krum:faulty=1,keep=3": exact.krum(rows, samples, 1, 3),
        "bulyan:faulty=1": exact.bulyan(rows, 1),
    }
    for strategy, model in expected.items():
        out = redpoll.aggregate(zip(rows, samples, strict=True), strategy).model
        assert (out.dtype, out.tolist()) == (dtype, model.tolist()), strategy


@pytest.mark.parametrize("count", [1, 2, 33, 320, 1001, 5000])
def test_the_median_of_any_count(count):
    rows = np.random.default_rng(count).standard_normal((count, 70))
    out = redpoll.aggregate([(row, 1) for row in rows], "median").model
    assert (out == np.median(rows, axis=0)).all()


def test_the_median_of_the_largest_integers_is_exact():
    rows = [np.array([2**64 - n], np.uint64) for n in (1, 2, 4, 9)]
    assert redpoll.aggregate([(row, 1) for row in rows], "median").model.tolist() == [2**64 - 3]


def test_minus_zero_sorts_below_zero():
    for rows, negative in [((0.0, -0.0, -0.0), True), ((-0.0, 0.0, 0.0), False)]:
        assert (
            np.signbit(redpoll.aggregate([(f32(x), 1) for x in rows], "median").model) == negative
        )


def test_krum_sees_small_distances_beside_large_values():
    updates = [(f32(1e4, y), 1) for y in (1, 0, 0.01, 0.02, 0.04)]
    assert bits([redpoll.aggregate(updates, "krum:faulty=1").model]) == bits([f32(1e4, 0.01)])


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("fedadam", [0.07351087, 0.15832237]),
        ("fedyogi", [0.00990099, 0.02323756]),
        ("fedadagrad", [0.09990010, 0.16675098]),
    ],
)
def test_the_first_steps_of_the_adaptive_optimisers(strategy, expected):
    results = np.concatenate(rounds(redpoll.Aggregator(strategy, f32(0)), f32(1), f32(1)))
    assert results.dtype == np.float32
    assert results == pytest.approx(expected, abs=1e-7)


def test_momentum_outlasts_a_snapshot():
    aggregator = redpoll.Aggregator("fedavgm", f32(0))
    assert rounds(aggregator, f32(1)) == [1]
    assert rounds(redpoll.Aggregator.restore(aggregator.snapshot()), f32(2)) == [f32(2.9)]


@pytest.mark.parametrize("strategy", OPTIMISERS)
def test_buffers_take_the_plain_mean(strategy):
    names = ["bn.running_var", "bn.running_mean", "a/moving_mean", "a/moving_variance", "ema.w"]

    def model(x, count):
        return {**dict.fromkeys([*names, "w"], f32(x)), "count": np.array(count)}

    aggregator = redpoll.Aggregator(strategy, model(1, 0), buffers=["ema.*"])
    out = rounds(aggregator, model(0.1, 5), model(0.1, 9))[1]
    assert [name for name in out if out[name] == f32(0.1)] == names
    assert out["count"] == 9


def test_a_list_takes_its_buffers_by_index():
    with pytest.warns(UserWarning, match="a list has no names"):
        redpoll.Aggregator("fedadam", [f32(0)])
    with pytest.warns(UserWarning, match="5 matches no tensor"):
        aggregator = redpoll.Aggregator("fedadam", [f32(0)] * 3, buffers=[0, -1, 5])
    assert [x == 1 for x in rounds(aggregator, [f32(1)] * 3)[0]] == [True, False, True]


@pytest.mark.parametrize("strategy", ALL)
def test_every_strategy_takes_every_dtype_and_copies_masks_through(strategy):
    def model(seed):
        return {**every_dtype(seed), "mask": f32(-np.inf, seed, np.inf)}

    updates = [(model(seed), seed) for seed in range(1, 8)]
    out = redpoll.aggregate(updates, strategy, model=model(0)).model
    assert [entry[:3] for entry in bits(out)] == [entry[:3] for entry in bits(model(0))]
    assert out["mask"][0] == -np.inf and 0 < out["mask"][1] < 8 and out["mask"][2] == np.inf

    aggregator = redpoll.Aggregator(strategy, model(0), memory=1000)
    for update, samples in reversed(updates):
        aggregator.contribute(str(samples), update, samples)
    assert bits(aggregator.aggregate().model) == bits(out)


@pytest.mark.parametrize("strategy", ALL)
@pytest.mark.parametrize("bad", [(np.nan, 1), (np.inf, 1), (-np.inf, np.nan), (-np.inf, np.inf)])
def test_every_strategy_finds_a_bad_value(strategy, bad):
    updates = [(f32(-np.inf, 1), 1)] * 6 + [(f32(*bad), 1)]
    with pytest.raises(redpoll.BadUpdate, match="update 6"):
        redpoll.aggregate(updates, strategy, model=f32(-np.inf, 0))


def test_a_result_that_overflows_changes_no_state():
    def half(x):
        return np.array([x], np.float16)

    aggregator, undisturbed = (redpoll.Aggregator("fedavgm", half(0)) for _ in range(2))
    rounds(aggregator, half(30_000))
    with pytest.raises(redpoll.BadValue, match="would hold inf"):
        rounds(aggregator, half(60_000))
    assert (
        rounds(aggregator, half(8), half(8)) == rounds(undisturbed, *map(half, (30_000, 8, 8)))[1:]
    )


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ("fedadm", "there are " + ", ".join(NAMES)),
        ("fedadam:beta=1", "it takes lr, beta1, beta2, tau"),
        ("median:trim=1", "it takes none"),
        ("fedadam:lr=fast", "needs a number"),
        ("fedadam:lr=nan", "needs a number"),
        ("fedadam:lr=1,lr=2", "twice"),
        ("trimmed-mean:trim=0.5", "below 0.5"),
        ("krum:faulty=1.5", "a count"),
        ("krum:faulty=2", "needs at least 5 updates, and the round has 3"),
        ("bulyan:faulty=1", "needs at least 7"),
        ("fedadam", "give that as model="),
    ],
)
def test_a_strategy_that_cannot_work_says_what_would(strategy, message):
    with pytest.raises(redpoll.BadValue, match=message):
        redpoll.aggregate([(f32(1), 1)] * 3, strategy)


def test_typed_strategies_are_their_texts():
    typed = {kind.name: str(kind()) for kind in strategies.Strategy.__subclasses__()}
    assert list(typed) == NAMES
    assert all(
        _native.check_strategy(typed[name]) == _native.check_strategy(name) for name in NAMES
    )
    updates = [(f32(x), 1) for x in (0, 1, 2, 9)]
    assert redpoll.aggregate(updates, strategies.TrimmedMean(trim=np.float64(0.25))).model == 1.5
    with pytest.raises(redpoll.BadValue, match="lr must be above 0"):
        strategies.FedAdam(lr=-1)


def test_diloco_is_pytorchs_nesterov_on_the_change():
    import torch

    x, means = torch.zeros(5, dtype=torch.float64), np.random.default_rng(0).normal(size=(6, 5))
    optimiser = torch.optim.SGD([x], lr=0.7, momentum=0.9, nesterov=True)
    models = rounds(redpoll.Aggregator("diloco", np.zeros(5)), *means)
    for mean, model in zip(means, models, strict=True):
        x.grad = x - torch.tensor(mean)
        optimiser.step()
        assert model == pytest.approx(x.numpy(), rel=1e-12)
