"""Linear regression, in which each client keeps a bias of its own between rounds."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


def errors(message, context):
    index = context.node_config["partition-id"]
    x = np.random.default_rng(index).normal(size=(10 + 3 * index, 3)).astype(np.float32)
    w = message.content["arrays"]["w"].numpy()
    bias = context.state.get("own", {"bias": 0.0})["bias"]
    return x, w, bias, x @ w + bias - (x @ np.float32([1, 2, 3]) + index)


@app.train()
def train(message, context):
    (x, w, bias, error), lr = errors(message, context), message.content["config"]["lr"]
    context.state["own"] = MetricRecord({"bias": bias - lr * float(error.mean())})
    arrays = ArrayRecord({"w": Array(w - lr * x.T @ error / len(x))})
    metrics = MetricRecord({"num-examples": len(x), "train_loss": float(error @ error), "lr": lr})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    *_, error = errors(message, context)
    metrics = MetricRecord({"num-examples": len(error), "loss": float((error**2).mean())})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
