"""From noise to ε and back, for a run's `Privacy` and for `ctx.private`."""

from redpoll import _checks, _native

__all__ = ["epsilon", "noise"]


def epsilon(noise: float, fraction: float, rounds: int, delta: float) -> float:
    """The ε of so many rounds or steps at this noise multiplier. It is never too low.

    `fraction` is the secret chance that a client or a record takes part in each; 1 for no sampling.
    """
    return _native.privacy_epsilon(_checks.number("noise", noise), *_rest(fraction, rounds, delta))


def noise(epsilon: float, fraction: float, rounds: int, delta: float) -> float:
    """The least noise multiplier, of three digits, that keeps so many rounds within `epsilon`."""
    epsilon = _checks.number("epsilon", epsilon)
    return _native.privacy_noise(epsilon, *_rest(fraction, rounds, delta))


def _rest(fraction: float, rounds: int, delta: float) -> tuple[float, int, float]:
    return (
        _checks.number("fraction", fraction),
        _checks.count("rounds", rounds),
        _checks.number("delta", delta),
    )
