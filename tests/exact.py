"""The strategies in exact arithmetic, written from their definitions."""

from fractions import Fraction

import ml_dtypes
import numpy as np
from helpers import FLOATS


def exact(x):
    return Fraction(float(x)) if x.dtype in FLOATS else Fraction(int(x))


def rounded(value, dtype):
    """The nearest value of `dtype`, with ties to even."""
    if dtype not in FLOATS:
        return np.array(round(value), dtype)
    info = ml_dtypes.finfo(dtype)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(value)
    unit = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    return np.array(float(round(value / unit) * unit)).astype(dtype)


def by_column(rows, combine):
    columns = zip(*([exact(x) for x in row] for row in rows), strict=True)
    return np.stack([rounded(combine(list(column)), rows[0].dtype) for column in columns])


def mean(rows, samples):
    return by_column(rows, lambda xs: sum(map(Fraction.__mul__, xs, samples)) / sum(samples))


def trimmed(rows, cut):
    return by_column(rows, lambda xs: sum(sorted(xs)[cut : len(xs) - cut]) / (len(xs) - 2 * cut))


def median(rows):
    return trimmed(rows, (len(rows) - 1) // 2)


def ranking(rows, among, faulty):
    """`among`, in the order of their Krum scores."""

    def score(a):
        others = (zip(rows[a], rows[b], strict=True) for b in among if b != a)
        distances = sorted(sum((exact(x) - exact(y)) ** 2 for x, y in pairs) for pairs in others)
        return sum(distances[: max(len(among) - faulty - 2, 1)])

    return sorted(among, key=score)


def krum(rows, samples, faulty, keep):
    best = ranking(rows, range(len(rows)), faulty)[:keep]
    return mean([rows[k] for k in best], [samples[k] for k in best])


def bulyan(rows, faulty):
    left, chosen = list(range(len(rows))), []
    while len(left) > 2 * faulty:
        chosen.append(left.pop(left.index(ranking(rows, left, faulty)[0])))
    kept = len(chosen) - 2 * faulty

    def around_median(xs):
        xs = sorted(xs)
        middle = (xs[(len(xs) - 1) // 2] + xs[len(xs) // 2]) / 2
        return sum(sorted(xs, key=lambda x: abs(x - middle))[:kept]) / kept

    return by_column([rows[k] for k in chosen], around_median)
