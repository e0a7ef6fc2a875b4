"""Writes north.csv, south.csv and east.csv: three hospitals' shares of one table.

It is scikit-learn's copy of the Wisconsin breast cancer data (Wolberg, Street, Mangasarian 1995).
"""

import numpy as np
import redpoll
from sklearn.datasets import load_breast_cancer

SITES = ["north", "south", "east"]

if __name__ == "__main__":
    data = load_breast_cancer()
    table, header = np.column_stack([data.data, data.target]), [*data.feature_names, "benign"]
    parts = redpoll.partition.dirichlet(data.target, len(SITES), alpha=2, min_size=80)
    for site, rows in zip(SITES, parts, strict=True):
        np.savetxt(f"{site}.csv", table[rows], "%g", ",", header=",".join(header), comments="")
        print(f"{site}.csv has {len(rows)} rows")
