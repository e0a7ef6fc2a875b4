"""FedAvg, and the rules for what goes in and comes out."""

import collections
import dataclasses
import pickle
import tracemalloc

import exact
import ml_dtypes
import numpy as np
import pytest
import redpoll
from helpers import FLOATS, INTEGERS, bits, every_dtype, f32
from hypothesis import given
from hypothesis import strategies as st


def mean(*models, **options):
    return redpoll.aggregate([(model, 1) for model in models], **options).model


def test_the_mean_is_weighted_by_samples_and_so_are_metrics():
    a = redpoll.Update({"w": f32(1, 2)}, 120, {"loss": 1.0, "only": np.float32(3)})
    out = redpoll.aggregate(iter([a, ({"w": f32(6, 7)}, np.int64(80), {"loss": 2})]))
    assert (out.model["w"].tolist(), out.samples) == ([3, 4], 200)
    assert out.metrics == {"loss": 1.4, "only": 3}
    with pytest.raises(dataclasses.FrozenInstanceError):
        out.samples = 1


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ([np.array(10), np.array(20)], np.array(15)),
        ([np.array(10), np.array(19) + 1], np.array(15)),
        ([np.array([True, False])] * 2, np.array([True, False])),
        ([np.ones(1, np.float16)] * 4096, np.ones(1, np.float16)),
        ([np.array([x], ml_dtypes.bfloat16) for x in (1, 3)], np.array([2], ml_dtypes.bfloat16)),
        ([f32(1e8), f32(1), f32(-1e8)], f32(1 / 3)),
        ([f32(-0.0)] * 2, f32(-0.0)),
        ([f32(3e38)] * 2, f32(3e38)),
        ([np.array([0, 1, -1, -2]), np.array([1, 2, 0, -1])], np.array([0, 2, 0, -2])),
    ],
)
def test_small_cases(inputs, expected):
    out = mean(*({"x": x} for x in inputs))
    assert type(out["x"]) is np.ndarray
    assert bits(out) == bits({"x": expected})


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@given(data=st.data())
def test_the_mean_of_integers_is_exact(dtype, data):
    row = st.lists(st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max), min_size=3, max_size=3)
    updates = data.draw(st.lists(st.tuples(row, st.integers(1, 2**53)), min_size=1, max_size=6))
    rows, samples = [np.array(row, dtype) for row, _ in updates], [n for _, n in updates]
    out = redpoll.aggregate(zip(rows, samples, strict=True)).model
    assert bits([out]) == bits([exact.mean(rows, samples)])


def test_a_mean_of_halves_is_rounded_once():
    # The mean lies just above a midpoint; by way of float32 it would land on it, and go down.
    low, high = (np.array([x], ml_dtypes.bfloat16) for x in (1, 1 + 2**-7))
    assert redpoll.aggregate([(low, 2**20), (high, 2**20 + 1)]).model == high


def test_every_dtype_and_shape_comes_back_as_it_went_in():
    model = every_dtype()
    before = bits(model)
    out = mean(model, model)
    assert bits(out) == before == bits(model)
    assert all(x.flags.writeable and not np.shares_memory(x, model[k]) for k, x in out.items())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: {"w": x},
        lambda x: collections.OrderedDict(w=x),
        lambda x: [x],
        lambda x: (x,),
        np.array,
    ],
)
def test_the_container_is_kept(wrap):
    out = mean(wrap(f32(1)), wrap(f32(3)))
    assert type(out) is type(wrap(f32(2)))
    assert out == wrap(f32(2))


def test_tensors_pair_by_name():
    out = mean({"b": f32(1), "a": f32(10)}, {"a": f32(30), "b": f32(3)})
    assert bits(out) == bits({"b": f32(2), "a": f32(20)})


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_any_layout_in_memory_is_read(arrange):
    x = np.arange(60, dtype=np.float32).reshape(6, 10)
    assert bits([mean(arrange(x), x + 2)]) == bits([x + 1])


def test_contiguous_arrays_are_not_copied():
    x = np.ones(1 << 22, np.float32)
    tracemalloc.start()
    try:
        mean(x, x)
        plain = tracemalloc.get_traced_memory()[1]
        mean(x[::-1], x)
        assert plain < x.nbytes / 10 < tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("bad", "tensor", "cause"),
    [
        (({"w": f32(1)}, 1), "w", "has shape [1], expected [3]"),
        (({"w": np.ones(3)}, 1), "w", "has dtype float64, expected float32"),
        (({}, 1), "w", "is missing"),
        (({"w": f32(1, 1, 1), "v": f32()}, 1), "v", "is not expected"),
        (({"module.w": f32(1, 1, 1)}, 1), "w", 'prefix "module."'),
        (({"_orig_mod.w": f32(1, 1, 1)}, 1), "w", "torch.compile"),
        (({"w": f32(1, np.nan, 1)}, 1), "w", "a NaN at [1]"),
        (({"w": f32(1, 1, np.inf)}, 1), "w", "holds inf at [2]"),
        *(
            (({"w": f32(1, 1, 1)}, n), None, "positive integer")
            for n in (0, -5, 2.5, True, "3", 2**70)
        ),
        (({"w": [1, 1, 1]}, 1), None, "tensor w is a list"),
        (({"w": np.ones(3, complex)}, 1), None, "complex128"),
        (({"w": np.ones(3, object)}, 1), None, "dtype object"),
        (({"w": np.zeros(3, "V2")}, 1), None, "unsupported dtype"),
        (({"w": np.ma.masked_array(f32(1, 1, 1))}, 1), None, "masked"),
        (({0: f32(1, 1, 1)}, 1), "w", "w is missing"),
        (({"w": f32(1, 1, 1)}, 1, {"loss": "low"}), None, "metric loss is a string"),
        ({"w": f32(1, 1, 1)}, None, "a pair (model, samples), not a dict"),
    ],
)
def test_a_bad_update_is_named_with_its_cause(bad, tensor, cause):
    with pytest.raises(redpoll.BadUpdate, match="update 1") as caught:
        redpoll.aggregate([({"w": f32(1, 2, 3)}, 1), bad])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.peer, error.tensor) == ("1", tensor)
    assert cause in error.cause
    assert cause in str(error)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_infinities_must_match_the_reference(dtype):
    def masked(*values):
        return np.array(values, dtype)

    assert mean(masked(-np.inf, 1), masked(-np.inf, 3)).tolist() == [-np.inf, 2]
    for other in (masked(np.inf, 1), masked(0, 1), masked(1, -np.inf)):
        with pytest.raises(redpoll.BadUpdate, match="update 1"):
            mean(masked(-np.inf, 1), other)
    for other in (masked(np.inf, 1), masked(1, -np.inf)):
        with pytest.raises(redpoll.BadUpdate, match="update 0"):
            mean(other, model=masked(-np.inf, 1))
    assert mean(masked(0, 1), model=masked(-np.inf, 1)).tolist() == [0, 1]


def test_an_empty_round_and_an_overflow_are_errors():
    with pytest.raises(redpoll.BadValue, match="no updates"):
        redpoll.aggregate([])
    with pytest.raises(redpoll.BadValue, match="would hold inf"):
        redpoll.aggregate([(np.array([1e308]), 5)] * 2)


def test_a_name_stays_text_in_a_message():
    with pytest.raises(redpoll.BadUpdate) as caught:
        mean({"a\n\x1b[2J": f32(1)}, {})
    assert caught.value.tensor == "a\n\x1b[2J"
    assert "\x1b" not in str(caught.value)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_aggregates_of_aggregates_agree_with_the_flat_mean(dtype):
    rng = np.random.default_rng(0)
    updates = [(rng.uniform(1, 2, 1000).astype(dtype), int(n)) for n in rng.integers(1, 900, 12)]
    flat = redpoll.aggregate(updates)
    site = redpoll.aggregate(updates[7:])
    redpoll.save(site.model, "site.npy")
    tiered = redpoll.aggregate([redpoll.aggregate(updates[:7]), ("site.npy", site.samples)])
    assert tiered.samples == flat.samples
    # Sums of float64 are rounded at each step; the others' only at the end.
    units = 4 if dtype == np.float64 else 1
    gap = np.abs(tiered.model.astype(float) - flat.model.astype(float)).max()
    assert gap <= units * float(ml_dtypes.finfo(dtype).eps)


def test_the_bits_are_those_of_a_plain_float64_sum_with_any_threads():
    rng = np.random.default_rng(0)
    updates = [(rng.standard_normal(300_001, np.float32), n) for n in range(1, 14)]
    expected = (sum(x.astype(np.float64) * n for x, n in updates) / 91).astype(np.float32)
    for threads in (None, 1, 2, 7):
        assert bits([redpoll.aggregate(updates, threads=threads).model]) == bits([expected])
