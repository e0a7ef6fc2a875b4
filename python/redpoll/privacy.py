"""Converts between a noise multiplier and ε, for a run's `Privacy` and for `ctx.private`."""

from redpoll import _checks, _native

__all__ = ["epsilon", "noise"]


def epsilon(noise: float, fraction: float, rounds: int, delta: float) -> float:
    """Returns the ε that a noise multiplier gives over many rounds. The result is never too low.

    Args:
        noise: The noise multiplier.
        fraction: The probability that a client or a record takes part in each round. Who takes part
            must stay secret. Give 1 for no sampling.
        rounds: The number of rounds, or of DP-SGD steps.
        delta: The δ that goes with the ε.
    """
    return _native.privacy_epsilon(_checks.number("noise", noise), *_rest(fraction, rounds, delta))


def noise(epsilon: float, fraction: float, rounds: int, delta: float) -> float:
    """Returns the smallest noise multiplier, to three digits, that stays within `epsilon`.

    The other arguments are those of `redpoll.privacy.epsilon`.
    """
    epsilon = _checks.number("epsilon", epsilon)
    return _native.privacy_noise(epsilon, *_rest(fraction, rounds, delta))


def _rest(fraction: float, rounds: int, delta: float) -> tuple[float, int, float]:
    return (
        _checks.number("fraction", fraction),
        _checks.count("rounds", rounds),
        _checks.number("delta", delta),
    )
