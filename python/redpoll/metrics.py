"""Pooled metrics: counts or sums of one client's data, which add up to those of all clients' data.

You can put one in any `metrics` dict, in an extra, or in a query's result. Each pooled metric has a
*headline*, which is one number that sums it up.

For a round `r`, `r.metrics[name]` is the headline, and `r.pooled[name]` is the whole object.
`float(m)` also returns the headline, and `a + b` pools two metrics.
"""

import numbers
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from redpoll import _checks, _native
from redpoll._errors import BadValue

__all__ = ["AUC", "Confusion", "Counts", "Histogram", "Moments", "Sum", "Survival"]

_T = TypeVar("_T")
_Floats = NDArray[np.float64]
_Integers = NDArray[np.int64]
_LABELS = (str, numbers.Real, np.bool_, type(None))


class _Field(Generic[_T]):
    """An attribute that Rust works out from the metric's counts and sums."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, metric: "_Pooled | None", owner: type) -> _T:
        if metric is None:
            return self  # type: ignore[return-value]
        value: _T = metric._summary[self._name]
        return value

    def __set__(self, metric: "_Pooled", value: _T) -> None:
        raise AttributeError(f"a metric's {self._name} can't be assigned")


class _Pooled:
    _held: _native.HeldMetric

    @cached_property
    def _summary(self) -> dict[str, Any]:
        return _native.Metrics.summary(self._held)

    def __float__(self) -> float:
        return self._held.headline()

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else repr(self)

    def __add__(self, other: Self) -> Self:
        if not isinstance(other, _Pooled):
            return NotImplemented
        total: Self = _wrap(self._held.plus(other._held))
        return total

    def __radd__(self, other: object) -> Self:
        # `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pooled) and self._held == other._held

    def __repr__(self) -> str:
        with np.printoptions(threshold=8, edgeitems=2):
            shown = (f"{name}={x}" for name, x in self._summary.items() if x is not None)
            return " ".join(f"{self._held.kind()}({', '.join(shown)})".split())

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_dict, (_native.Metrics.to_dict(self._held),)


class Sum(_Pooled):
    """A number, or an array that is sent whole and added element by element, with no weights.

    The headline is the sum of all the elements.
    """

    value = _Field[Any]()
    """The sum: a float, or an array of floats."""

    def __init__(self, x: Any) -> None:
        if hasattr(x, "isna"):
            raise BadValue(
                f"Sum would send each row of a {type(x).__name__}, and add rows by their position: "
                "give a column's .sum(), use Counts for labels, or .to_numpy() if you mean that"
            )
        self._held = _native.Metrics.sum(_floats("x", x))


class Moments(_Pooled):
    """The mean and the spread of values, or of each column of a table. NaN counts as missing.

    The headline is the mean of all values. A DataFrame's column names must agree between clients.
    """

    count = _Field[Any]()
    """How many values there are. For a table, there is one entry for each column."""
    missing = _Field[Any]()
    """How many values are missing. For a table, there is one entry for each column."""
    mean = _Field[Any]()
    """The mean. For a table, there is one entry for each column."""
    std = _Field[Any]()
    """The standard deviation, with the divisor n - 1 as in pandas. For a table, there is one entry
    for each column."""
    columns = _Field[list[str] | None]()
    """The names of a DataFrame's columns, or None."""

    def __init__(self, values: Any) -> None:
        columns = [str(name) for name in values.columns] if hasattr(values, "columns") else None
        self._held = _native.Metrics.moments(_floats("values", values), columns)


class Histogram(_Pooled):
    """How many values lie in each bin between `edges`, as in `np.histogram`.

    Values outside the edges count as `below` or `above`, and NaN as `missing`. The headline is the
    median.
    """

    edges = _Field[_Floats]()
    """The edges of the bins."""
    counts = _Field[_Integers]()
    """How many values lie in each bin."""
    below = _Field[int]()
    """How many values lie below the first edge."""
    above = _Field[int]()
    """How many values lie above the last edge."""
    missing = _Field[int]()
    """How many values are missing."""
    median = _Field[float]()
    """The median, which is the headline."""

    def __init__(self, values: Any, edges: Any) -> None:
        # The elements of an array are alike, but the columns of a table are not.
        floats = (_vector if hasattr(values, "columns") else _floats)("values", values)
        self._held = _native.Metrics.histogram(floats, _vector("edges", edges))

    def quantile(self, q: float) -> float:
        """Returns the quantile `q`, interpolated within its bin.

        The result is infinite if the quantile lies outside the edges.
        """
        return self._held.quantile(_checks.number("q", q))


class Counts(_Pooled):
    """How often each label occurs. A label is text or a whole number. The headline is the total.

    Clients may know different labels. If you give `categories`, any other label is an error. None
    and NaN count as `missing`. If both `1` and `"1"` occur, they count together, under the text.
    """

    counts = _Field[dict[Any, int]]()
    """The count of each label."""
    missing = _Field[int]()
    """How many labels are missing."""

    def __init__(self, labels: Any, categories: Iterable[Any] | None = None) -> None:
        known = None if categories is None else _labels("categories", categories)
        self._held = _native.Metrics.counts(_labels("labels", labels), known)


class Confusion(_Pooled):
    """A confusion matrix of `true` and `predicted` labels. The headline is the accuracy.

    `classes` is the number of classes, or their labels.
    """

    classes = _Field[list[Any]]()
    """The labels of the classes."""
    matrix = _Field[_Integers]()
    """The counts, with a row for each true class and a column for each predicted class."""
    accuracy = _Field[float]()
    """The share of the predictions that are right."""
    precision = _Field[_Floats]()
    """The precision of each class, or 0 where it is undefined."""
    recall = _Field[_Floats]()
    """The recall of each class, or 0 where it is undefined."""
    f1 = _Field[_Floats]()
    """The F1 score of each class, or 0 where it is undefined."""

    def __init__(self, true: Any, predicted: Any, classes: int | Iterable[Any]) -> None:
        if isinstance(classes, numbers.Integral):
            # Rust refuses a count past its limit, which need not be spelt out first.
            classes = range(min(int(classes), 2**20))
        self._held = _native.Metrics.confusion(
            _labels("true", true), _labels("predicted", predicted), _labels("classes", classes)
        )


class AUC(_Pooled):
    """The area under the ROC curve, for `true` labels of 0 or 1 and `scores` from 0 to 1.

    Scores that fall into the same one of the `bins` count as tied. The headline is the area.
    """

    area = _Field[float]()
    """The area under the curve of the binned scores."""
    error = _Field[float]()
    """The most by which the area for the exact scores can differ from `area`."""
    curve = _Field[tuple[_Floats, _Floats]]()
    """The false positive rates and the true positive rates, as the threshold falls bin by bin."""

    def __init__(self, true: Any, scores: Any, bins: int = 4096) -> None:
        self._held = _native.Metrics.auc(
            _vector("true", true), _vector("scores", scores), _checks.count("bins", bins, least=1)
        )


class Survival(_Pooled):
    """The Kaplan-Meier estimate of a survival curve.

    `events` is 1 where a time ended in the event, and 0 where it was censored. Each time is rounded
    up to one of the `edges`. The headline is the median time.
    """

    edges = _Field[_Floats]()
    """The times at which the curve is estimated."""
    curve = _Field[_Floats]()
    """The share of subjects that are still without the event just after each edge."""
    median = _Field[float]()
    """The median survival time. It is infinite if the curve stays above a half."""

    def __init__(self, times: Any, events: Any, edges: Any) -> None:
        self._held = _native.Metrics.survival(
            _vector("times", times), _vector("events", events), _vector("edges", edges)
        )


def _wrap(held: _native.HeldMetric) -> Any:
    metric = object.__new__(globals()[held.kind()])
    metric._held = held
    return metric


def _from_dict(fields: dict[str, Any]) -> Any:
    return _wrap(_native.Metrics.from_dict(fields))


def _array(given: Any) -> NDArray[Any]:
    """`given` in NumPy, with None for the entries that pandas or a mask calls missing."""
    if hasattr(given, "detach"):
        tensor = given.detach().cpu()
        given = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    elif hasattr(given, "isna") and np.asarray(given.isna()).any():
        given = np.where(given.isna(), None, np.asarray(given, dtype=object))  # type: ignore[call-overload]
    elif np.ma.is_masked(given):
        given = np.array(given.tolist(), dtype=object)
    elif isinstance(given, Iterable) and not hasattr(given, "__array__"):
        given = np.array(list(given), dtype=object)
    return np.asarray(given)


def _floats(name: str, given: Any) -> _Floats:
    if isinstance(given, str | bytes | dict) or given is None:
        raise BadValue(f"{name} must be numbers, not {type(given).__name__}")
    array = _array(given)
    if array.dtype.kind in "cmM":
        raise BadValue(f"{name} must be real numbers, not {array.dtype}")
    try:
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        for column in given.columns if hasattr(given, "columns") else ():
            _floats(f"column {column}", array[:, list(given.columns).index(column)])
        raise BadValue(f"{name} must be numbers: {error}") from None


def _one_column(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim == 0 or array.shape[1:] not in [(), (1,)]:
        raise BadValue(f"{name} must be a list, or one column, not of shape {array.shape}")
    return array.reshape(-1)


def _vector(name: str, given: Any) -> _Floats:
    return _one_column(name, _floats(name, given))


def _labels(name: str, given: Any) -> Any:
    if isinstance(given, str | bytes):
        raise BadValue(f"{name} must be a list, not one text")
    array = _one_column(name, _array(given))
    if array.dtype.kind in "biuf":
        return array
    labels = array.tolist()
    if odd := {type(label) for label in labels if not isinstance(label, _LABELS)}:
        kind = min(kind.__name__ for kind in odd)
        raise BadValue(f"a label is text or a whole number, not {kind}: make it text, as by str")
    return labels
