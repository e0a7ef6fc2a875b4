"""The mean and the deviation of a column over all sites, which share only sums, and no server.

python examples/tables/make_tables.py
for site in north south east; do python examples/statistics/with_mapper.py $site.csv & done; wait

Each site runs this with its own table, and all print the same.
"""

import argparse

import numpy as np
import redpoll

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("table")
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--store", default="shared", help="a folder, or redis://HOST:PORT")
    given = parser.parse_args()

    column = np.loadtxt(given.table, delimiter=",", skiprows=1, usecols=0)
    mapper = redpoll.Mapper("statistics", store=given.store, key=given.table)
    count, total = mapper.all_reduce([len(column), column.sum()], "sum", peers=given.sites, step=0)
    mean = total / count
    squares = mapper.all_reduce(((column - mean) ** 2).sum(), "sum", peers=given.sites, step=1)
    print(f"{count} rows: mean {mean:.4f}, deviation {np.sqrt(squares / count):.4f}")
