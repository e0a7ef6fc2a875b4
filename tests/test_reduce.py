"""`reduce`, against NumPy in f64 and against Python's exact integers."""

import functools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import redpoll
from helpers import DTYPES, FLOATS, INTEGERS, bits, f32
from hypothesis import given
from hypothesis import strategies as st
from redpoll import Mapper

STEPS = {"sum": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}


def reduced(values, op="sum", initial=None, store=None):
    mapper = Mapper("m", store)
    mapper.clear()
    for key, value in reversed(list(zip("abcdefgh", values, strict=False))):
        mapper.map(value, key)
    return mapper.reduce(op, initial)


def expected(arrays, op):
    total = functools.reduce(STEPS[op], [x.astype(np.float64) for x in arrays])
    total = total / len(arrays) if op == "mean" else total
    return np.asarray(total if arrays[0].dtype in FLOATS else np.round(total), arrays[0].dtype)


@pytest.mark.parametrize("op", STEPS)
@pytest.mark.parametrize("length", [5, 150_001], ids=["small", "large"])
def test_every_dtype_with_keys_in_any_order(store, op, length):
    rng = np.random.default_rng(0)
    shapes = [(length,), (), (0, 2), (3, 1)]
    layout = [(dtype, shape) for dtype in DTYPES for shape in shapes]
    models = [
        {str(item): np.asarray(rng.integers(0, 4, item[1])).astype(item[0]) for item in layout}
        for _ in range(4)
    ]
    want = {name: expected([model[name] for model in models], op) for name in models[0]}
    shuffled = [{str(name): m[name] for name in rng.permutation(list(m))} for m in models[1:]]
    assert bits(reduced([models[0], *shuffled], op, store=store.url)) == bits(want)
    assert bits(reduced(shuffled, op, models[0], store.url)) == bits(want)


@pytest.mark.parametrize("length", [1, 400_000])
def test_floats_are_summed_in_key_order_and_rounded_once(length):
    full = functools.partial(np.full, length, dtype=np.float32)
    assert set(reduced([full(1e8), full(1), full(-1e8)], "mean")) == {np.float32(1 / 3)}
    assert set(reduced([full(1e30), full(-1e30), full(1)])) == {1}
    assert set(reduced([full(1), full(1e30), full(-1e30)])) == {0}
    noise = np.random.default_rng(0).standard_normal((5, length), np.float32)
    assert np.array_equal(reduced(noise, "mean"), redpoll.aggregate([(x, 1) for x in noise]).model)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", STEPS)
def test_nan_and_infinities_follow_ieee(dtype, op):
    special = np.array([np.nan, np.inf, -np.inf, 0, 2], dtype)
    pairs = [x.ravel() for x in np.meshgrid(special, special)]
    with np.errstate(invalid="ignore"):
        want = expected(pairs, op).astype(float)
    assert np.array_equal(reduced(pairs, op).astype(float), want, equal_nan=True)


def test_zeros_keep_their_sign():
    zeros = [f32(0.0, -0.0, -0.0), f32(-0.0, 0.0, -0.0)]
    signs = {op: np.signbit(reduced(zeros, op)).tolist() for op in ("max", "min", "sum")}
    assert signs == {"max": [0, 0, 1], "min": [1, 1, 1], "sum": [0, 0, 1]}


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_exact_or_an_error(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = st.sampled_from([low, high, 0, 1, 2, max(low, -1)]) | st.integers(low, high)
    exact = {"sum": sum, "mul": math.prod, "max": max, "min": min}
    exact["mean"] = lambda values: round(Fraction(sum(values), len(values)))

    @given(st.lists(numbers, min_size=1, max_size=5))
    def check(values):
        reduced([np.array([x], dtype) for x in values], "max")
        for op, function in exact.items():
            if low <= function(values) <= high:
                assert Mapper("m").reduce(op).tolist() == [function(values)]
            else:
                with pytest.raises(redpoll.BadValue, match=f"{op} of value overflows {dtype}"):
                    Mapper("m").reduce(op)

    check()


def test_an_overflow_in_a_large_value_names_its_tensor():
    model = {"w": np.zeros(300_000), "steps": np.array(2**62)}
    with pytest.raises(redpoll.BadValue, match=r'value\["steps"\] overflows int64'):
        reduced([model, model])


def test_plain_numbers_mix_as_in_python():
    values = [{"n": 1, "x": (1, True), "g": None}, {"g": None, "x": [0.5, True], "n": 2}]
    assert repr(reduced(values)) == repr({"n": 3, "x": (1.5, 2), "g": None})
    assert repr(reduced([1, 2], "mean")) == "1.5"
    assert repr(reduced([np.float32(1), np.float32(2)], "max")) == "np.float32(2.0)"
    assert reduced([2**62, 2**62, 0.5]) == 2.0**63
    for values in ([2**62, 2**62], [2**70]):
        with pytest.raises(redpoll.BadValue, match="overflows int64"):
            reduced(values)


def test_initial_counts_once_and_is_left_alone():
    start = f32(10, 20)
    assert reduced([f32(1, 2)], "sum", start).tolist() == [11, 22]
    assert reduced([f32(2, 2), f32(3, 2)], "mean", start).tolist() == [5, 8]
    assert reduced([], "sum", start) is not start and start.tolist() == [10, 20]
    model = {"w": f32(1, 5), "n": np.array([7]), "x": 2}
    want = {"w": f32(3, 15), "n": np.array([21]), "x": 6}
    assert repr(reduced([model], "mul", 3)) == repr(want)
    assert reduced([model], "max", -math.inf)["n"] == 7
    with pytest.raises(redpoll.BadValue, match="initial is not a whole number"):
        reduced([model], "sum", 0.5)
    with pytest.raises(redpoll.BadUpdate, match="key a does not match initial"):
        reduced([f32(1)], "sum", np.zeros(1))


@pytest.mark.parametrize("length", [3, 300_000])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"w": f32(1)}, r'value\["w"\] has shape \[1\], expected'),
        ({"b": [np.zeros(1)]}, r'value\["b"\]\[0\] has dtype float64, expected float32'),
        ({"b": []}, "has length 0, expected 1"),
        ({"b": [1.0]}, "is a float of Python's, expected an array"),
        ({"b": ["text"]}, "is a string, not a number or an array"),
        ({"c": 1}, r'value\["c"\] is not expected'),
    ],
)
def test_a_value_that_does_not_fit_is_named(length, change, cause):
    good = {"w": np.zeros(length, np.float32), "b": [f32(1)]}
    with pytest.raises(redpoll.BadUpdate, match=f"(?s)key c does not match key a.*{cause}") as bad:
        reduced([good, good, operator.or_(good, change), good])
    assert bad.value.peer == "c"
