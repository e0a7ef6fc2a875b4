"""A study's cohort table and Kaplan-Meier curve, from queries. There is no model and no round.

python examples/study/patients.py
python examples/study/cohort.py
redpoll ask examples/study/cohort.py describe --clients north,south,east
"""

from typing import Any

import pandas as pd
import patients
import redpoll
from redpoll.metrics import Counts, Moments, Sum, Survival

MEASURES, MONTHS = ["age", "bmi", "marker"], range(61)

app = redpoll.App(version="1")


@app.query
def describe(value: None, ctx: redpoll.Context) -> dict[str, Any]:
    table = patients.read(ctx)
    return {
        "patients": Sum(len(table)),
        "measures": Moments(table[MEASURES]),
        "stage": Counts(table["stage"]),
        "survival": Survival(table["months"], table["died"], MONTHS),
    }


def summary(described: dict[str, Any]) -> dict[str, str]:
    """One column of the cohort table."""
    count, measures, survival = (described[k] for k in ("patients", "measures", "survival"))
    column = {"patients": f"{count.value:.0f}"}
    for index, name in enumerate(MEASURES):
        column[f"{name}, mean (SD)"] = f"{measures.mean[index]:.2f} ({measures.std[index]:.2f})"
        column[f"{name}, missing"] = f"{measures.missing[index]}"
    for stage in ("I", "II", "III", "IV"):
        column[f"stage {stage}"] = f"{described['stage'].counts.get(stage, 0)}"
    for month in (12, 36):
        column[f"alive at {month} months"] = f"{survival.curve[month]:.1%}"
    return column | {"median months": f"{survival.median:.0f}"}


if __name__ == "__main__":
    replies = redpoll.Run(app, list(patients.SITES)).ask("describe")
    columns = {**replies, "all": replies.sum()}
    print(pd.DataFrame({name: summary(x) for name, x in columns.items()}).to_string())
