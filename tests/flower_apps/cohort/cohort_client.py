"""Answers two queries about a table of patients."""

import numpy as np
import pandas as pd
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


def patients(context):
    index = context.node_config["partition-id"]
    rng, count = np.random.default_rng(index), 20 + 10 * index
    return pd.DataFrame({"age": rng.integers(0, 100, count), "ward": rng.choice([*"abc"], count)})


@app.query()
def ages(message, context):
    table, bins = patients(context), message.content["config"].get("bins", 2)
    counts = np.histogram(table["age"], bins, (0, 100))[0].tolist()
    found = MetricRecord({"ages": counts, "num-examples": len(table)})
    return Message(RecordDict({"found": found}), reply_to=message)


@app.query("wards")
def wards(message, context):
    busiest = ConfigRecord({"busiest": patients(context)["ward"].mode()[0]})
    return Message(RecordDict({"found": busiest}), reply_to=message)
