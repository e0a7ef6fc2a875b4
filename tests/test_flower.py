"""A run that moves over from Flower keeps its curve."""

import numpy as np
import pytest
import redpoll
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as flower
from flwr.server.strategy import aggregate as functions
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords


def updates(around, count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        ([x + rng.normal(0.1, 0.3, x.shape).astype(x.dtype) for x in around], int(samples))
        for samples in rng.integers(1, 500, count)
    ]


def start(dtype=np.float32):
    return [np.zeros((7, 31), dtype), np.ones(13, dtype)]


def assert_close(ours, theirs, tolerance=1e-6):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def through_messages(given):
    records = [
        RecordDict(
            {
                "a": ArrayRecord({str(k): Array(x) for k, x in enumerate(model)}),
                "m": MetricRecord({"n": n}),
            }
        )
        for model, n in given
    ]
    return aggregate_arrayrecords(records, "n").to_numpy_ndarrays()


@pytest.mark.parametrize("count", [11, 16])
@pytest.mark.parametrize(
    ("strategy", "peer"),
    [
        ("fedavg", through_messages),
        ("fedprox", functions.aggregate),
        ("median", functions.aggregate_median),
        ("trimmed-mean", lambda given: functions.aggregate_trimmed_avg(given, 0.2)),
        ("krum:faulty=2", lambda given: functions.aggregate_krum(given, 2, 0)),
        ("krum:faulty=2,keep=4", lambda given: functions.aggregate_krum(given, 2, 4)),
    ],
)
def test_strategies_without_state(strategy, peer, count):
    given = updates(start(), count)
    assert_close(redpoll.aggregate(given, strategy).model, peer(given))


def test_bulyan():
    # An odd count is chosen, so no two values are equally near the median by construction.
    given = updates(start(np.float64), 13)
    ours = redpoll.aggregate(given, "bulyan:faulty=2").model
    assert_close(ours, functions.aggregate_bulyan(given, 2, functions.aggregate_krum, to_keep=0))


@pytest.mark.filterwarnings("ignore:a list has no names")
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (np.float64, 1e-10)])
@pytest.mark.parametrize(
    ("strategy", "peer", "options"),
    [
        ("fedavgm:lr=0.7", flower.FedAvgM, {"server_learning_rate": 0.7, "server_momentum": 0.9}),
        ("fedadam", flower.FedAdam, {"eta": 0.1, "tau": 1e-3}),
        ("fedyogi", flower.FedYogi, {"eta": 0.01, "tau": 1e-3}),
        ("fedadagrad", flower.FedAdagrad, {"eta": 0.1, "tau": 1e-3}),
    ],
)
def test_server_optimisers(strategy, peer, options, dtype, tolerance):
    ours = redpoll.Aggregator(strategy, start(dtype))
    theirs = peer(initial_parameters=ndarrays_to_parameters(start(dtype)), **options)
    for round in range(1, 9):
        results = []
        for client, (model, samples) in enumerate(updates(ours.model, 5, seed=round)):
            ours.contribute(str(client), model, samples)
            fit = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(model), samples, {})
            results.append((None, fit))
        expected = parameters_to_ndarrays(theirs.aggregate_fit(round, results, [])[0])
        assert_close(ours.aggregate().model, expected, tolerance)
