"""The synthetic table that both kinds of trees learn: two classes, in uneven shares by client."""

import numpy as np
import redpoll
from sklearn.datasets import make_classification

Rows = tuple[np.ndarray, np.ndarray]


def setup(ctx: redpoll.Context) -> list[dict[str, Rows]]:
    """Each client's rows for training, and a quarter that it holds out."""
    x, y = make_classification(
        8000, 12, n_informative=8, n_clusters_per_class=4, random_state=ctx.run_seed
    )
    tables = []
    for own in redpoll.partition.dirichlet(y, ctx.clients, alpha=5, seed=ctx.run_seed):
        train, held = own[own % 4 != 0], own[own % 4 == 0]
        tables.append({"train": (x[train], y[train]), "held": (x[held], y[held])})
    return tables
