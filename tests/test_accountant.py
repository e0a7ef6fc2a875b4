"""ε is never below an exact value, and within 1% of dp_accounting's."""

import json
import math

import numpy as np
import pytest
import redpoll
from helpers import ROOT
from private_runs import oracle
from redpoll.privacy import epsilon, noise
from scipy.optimize import brentq
from scipy.stats import norm

ROWS = json.loads((ROOT / "tests/samples/epsilons.json").read_text())["rows"]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['pld']:.2f}")
def test_the_recorded_values(row):
    found = epsilon(row["noise_multiplier"], row["sampling_rate"], row["rounds"], row["delta"])
    assert found == pytest.approx(row["pld"], rel=0.002) and found < row["rdp"]
    assert found >= (row["exact"] or 0)


def exact_for_one_release(z, q, delta):
    """Removing a member is the worse order here, and its δ has a closed form."""

    def excess(e):
        x = z * z * math.log((math.exp(e) - 1 + q) / q) + 0.5
        return q * norm.sf((x - 1) / z) - (math.expm1(e) + q) * norm.sf(x / z) - delta

    return brentq(excess, 0, 300, xtol=1e-14)


@pytest.mark.parametrize("delta", [1e-4, 1e-9, 1e-15, 1e-20])
@pytest.mark.parametrize(("z", "q"), [(0.3, 0.5), (0.8, 0.01), (1, 0.999), (4, 0.1), (30, 0.5)])
def test_one_sampled_release_is_just_above_its_exact_value(z, q, delta):
    exact = exact_for_one_release(z, q, delta)
    assert exact <= epsilon(z, q, 1, delta) <= 1.01 * exact


@pytest.mark.parametrize("delta", [1e-5, 1e-12, 1e-20])
def test_many_releases_that_nearly_all_take_part_in_cost_nearly_the_closed_form(delta):
    # The closed form bounds the result from above, so only the lower bound tests the FFT's tail.
    assert epsilon(20, 0.999, 1000, delta) / epsilon(20, 1, 1000, delta) == pytest.approx(1, 0.002)
    assert epsilon(20, 0.999, 1000, delta) < epsilon(20, 1, 1000, delta)


@pytest.mark.parametrize("seed", range(6))
def test_random_settings_lie_between_the_oracles_bounds(seed):
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    z, q, rounds, delta = 10 ** np.random.default_rng(seed).uniform(
        [0, -2, 0, -8], [0.7, 0, 2.5, -3]
    )
    options = {"sampling_prob": q, "pessimistic_estimate": False, "use_connect_dots": False}
    low = (
        from_gaussian_mechanism(z, **options).self_compose(int(rounds)).get_epsilon_for_delta(delta)
    )
    assert low <= epsilon(z, q, int(rounds), delta) <= 1.01 * oracle(z, q, int(rounds), delta)


def test_noise_is_the_least_of_three_digits():
    assert noise(8, 1, 100, 1e-5) == 6.01
    for budget, q, rounds in [(1, 0.01, 5000), (8, 0.1, 100), (0.1, 1, 50), (500, 0.5, 3)]:
        z = noise(budget, q, rounds, 1e-6)
        lower = z - 10 ** (math.ceil(math.log10(z)) - 3)
        assert float(f"{z:.3g}") == z
        assert epsilon(z, q, rounds, 1e-6) <= budget < epsilon(lower, q, rounds, 1e-6)


def test_the_ends_of_each_range():
    assert epsilon(1, 0.5, 0, 1e-5) == 0
    for z in (0.001, 0.05, 10_000):
        for q, rounds, delta in [(1e-300, 10**9, 1e-20), (0.5, 10**9, 0.999), (1, 1, 1e-20)]:
            assert 0 <= epsilon(z, q, rounds, delta) <= epsilon(z, 1, rounds, delta) < math.inf


@pytest.mark.parametrize(
    ("function", "arguments", "words"),
    [
        (epsilon, (0, 1, 1, 1e-5), "noise must be from 0.001 to 10000, not 0"),
        (epsilon, (math.nan, 1, 1, 1e-5), "noise must be"),
        (epsilon, (1, 1.5, 1, 1e-5), "fraction must be"),
        (epsilon, (1, 1, 10**10, 1e-5), "rounds must be at most"),
        (epsilon, (1, 1, 1, 0), "delta must be"),
        (epsilon, (1, 1, 1, 1), "delta must be"),
        (noise, (0, 1, 1, 1e-5), "epsilon must be"),
        (noise, (math.inf, 1, 1, 1e-5), "epsilon must be"),
        (noise, (1, 1, 0, 1e-5), "rounds must be at least 1"),
        (noise, (1e-4, 1, 10**6, 1e-9), "can't pay for 1000000 rounds"),
    ],
)
def test_refusals(function, arguments, words):
    with pytest.raises(redpoll.BadValue, match=words):
        function(*arguments)


def test_the_known_answers_of_the_rust_tests_are_the_oracles():
    import privacy_oracle

    known = (ROOT / "crates/redpoll-privacy/known_answers.json").read_text()
    assert json.loads(known) == privacy_oracle.known_answers()
