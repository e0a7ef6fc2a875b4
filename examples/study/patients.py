"""Writes three hospitals' tables of synthetic patients, such as north-patients.csv.

python examples/study/patients.py

`months` is how long a patient was followed, and `died` whether that ended in death. `responded`
is whether the treatment worked. Some values of `bmi` are missing.
"""

import numpy as np
import pandas as pd
import redpoll

# Each site's patients: how many, their mean age, and the stages that it treats.
SITES = {
    "north": (900, 58, ["I", "II", "III"]),
    "south": (400, 66, ["I", "II", "III", "IV"]),
    "east": (200, 72, ["III", "IV"]),
}


def read(ctx: redpoll.Context) -> pd.DataFrame:
    """The site's table, or the file that its worker has as `--set table=FILE`."""
    return pd.read_csv(ctx.config.get("table", f"{ctx.client}-patients.csv"))


def synthetic(
    rows: int, mean_age: int, stages: list[str], rng: np.random.Generator
) -> pd.DataFrame:
    age, bmi = rng.normal(mean_age, 9, rows).round(), rng.normal(27, 4, rows).round(1)
    stage = rng.choice(stages, rows)
    severity = np.searchsorted(["I", "II", "III", "IV"], stage)
    marker = rng.lognormal(0.3 * severity, 0.4).round(2)
    risk = 0.06 * (age - 60) + 0.05 * (bmi - 27) + 0.9 * (marker - 1.5)
    death, last_visit = rng.exponential(50 * np.exp(-risk)), rng.uniform(12, 60, rows)
    table = {"age": age, "bmi": np.where(rng.random(rows) < 0.08, np.nan, bmi), "marker": marker}
    table |= {"stage": stage, "responded": (rng.logistic(size=rows) > risk).astype(int)}
    table |= {"months": np.ceil(np.minimum(death, last_visit)).astype(int)}
    return pd.DataFrame(table | {"died": (death <= last_visit).astype(int)})


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for site, (rows, mean_age, stages) in SITES.items():
        synthetic(rows, mean_age, stages, rng).to_csv(f"{site}-patients.csv", index=False)
        print(f"{site}-patients.csv has {rows} synthetic patients")
