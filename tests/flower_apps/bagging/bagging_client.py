"""Grows one more of XGBoost's trees in each round."""

import numpy as np
import xgboost
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


def data(context):
    x = np.random.default_rng(context.node_config["partition-id"]).normal(size=(60, 3))
    return xgboost.DMatrix(x, x[:, 0] + x[:, 1] > 0, nthread=1)


def booster(message, context, table):
    entries = context.run_config.items()
    params = {key[7:].replace("-", "_"): it for key, it in entries if key.startswith("params.")}
    trees = xgboost.Booster(params, [table])
    if saved := message.content["arrays"]["0"].numpy().tobytes():
        trees.load_model(bytearray(saved))
    return trees


@app.train()
def train(message, context):
    table = data(context)
    trees = booster(message, context, table)
    before = trees.num_boosted_rounds()
    trees.update(table, before)
    sent = trees[before:] if context.run_config["method"] == "bagging" else trees
    arrays = ArrayRecord([np.frombuffer(sent.save_raw("json"), np.uint8)])
    metrics = MetricRecord({"num-examples": table.num_row()})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    table = data(context)
    is_right = (booster(message, context, table).predict(table) > 0.5) == table.get_label()
    metrics = MetricRecord({"num-examples": table.num_row(), "accuracy": float(is_right.mean())})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
