"""Splits a data set among simulated clients.

Each function returns one array for each client, with the indices of that client's samples in rising
order. Every sample goes to exactly one client. The same arguments give the same split on every
machine.
"""

from collections.abc import Sized

import numpy as np
from numpy.typing import ArrayLike, NDArray

from redpoll import _checks, _native
from redpoll._errors import BadValue

__all__ = ["dirichlet", "iid", "shards"]


def iid(samples: int | Sized, clients: int, *, seed: int = 0) -> list[NDArray[np.int64]]:
    """Splits the samples evenly and at random. `samples` is a count, or anything with a length."""
    count = len(samples) if isinstance(samples, Sized) else _checks.count("samples", samples)
    return _native.iid(count, _checks.count("clients", clients), _checks.count("seed", seed))


def dirichlet(
    labels: ArrayLike, clients: int, alpha: float = 0.5, *, min_size: int = 1, seed: int = 0
) -> list[NDArray[np.int64]]:
    """Divides each label's samples among the clients, in shares from a Dirichlet distribution.

    The smaller `alpha` is, the more the clients differ, in labels and in size. A client with fewer
    than `min_size` samples gets some from the largest client.
    """
    return _native.dirichlet(
        _ranks(labels),
        _checks.count("clients", clients),
        _checks.number("alpha", alpha),
        _checks.count("min_size", min_size),
        _checks.count("seed", seed),
    )


def shards(
    labels: ArrayLike, clients: int, per_client: int = 2, *, seed: int = 0
) -> list[NDArray[np.int64]]:
    """Sorts the samples by label, cuts them into equal shards, and gives each client
    `per_client`."""
    return _native.shards(
        _ranks(labels),
        _checks.count("clients", clients),
        _checks.count("per_client", per_client),
        _checks.count("seed", seed),
    )


def _ranks(labels: ArrayLike) -> NDArray[np.int64]:
    array = np.asarray(labels)
    if array.ndim != 1:
        raise BadValue(f"labels must hold one label for each sample, not the shape {array.shape}")
    return np.unique(array, return_inverse=True)[1].astype(np.int64)
