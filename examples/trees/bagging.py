"""Boosted trees by bagging: in each round, every client adds a tree of its own, with XGBoost.

redpoll run examples/trees/bagging.py --clients 8 --rounds 30 --out runs/bagging

The model is the bytes of XGBoost's JSON. `booster(redpoll.load("runs/bagging/model.safetensors"))`
is an ordinary `xgboost.Booster`.
"""

import json

import redpoll
import synthetic
import xgboost
from redpoll.metrics import AUC

# Left to itself, XGBoost would take `base_score` from each client's own labels.
SETTINGS = {"objective": "binary:logistic", "base_score": 0.5, "max_depth": 5}
ETA = 0.3

app = redpoll.App(version="1")
app.setup(synthetic.setup)


def booster(model: bytes) -> xgboost.Booster | None:
    return xgboost.Booster(model_file=bytearray(model)) if model else None


def joined(models: list[bytes]) -> bytes:
    """One model with the trees of all."""
    parsed = [json.loads(model) for model in models if model]
    forests = [model["learner"]["gradient_booster"]["model"] for model in parsed]
    trees = [tree for forest in forests for tree in forest["trees"]]
    forests[0]["trees"] = [tree | {"id": index} for index, tree in enumerate(trees)]
    forests[0]["gbtree_model_param"]["num_trees"] = str(len(trees))
    forests[0].update(tree_info=[0] * len(trees), iteration_indptr=list(range(len(trees) + 1)))
    return json.dumps(parsed[0]).encode()


@app.init
def init(ctx: redpoll.Context) -> bytes:
    return b""


@app.round
def bagging(model: bytes, server: redpoll.Server) -> bytes:
    replies = server.train(model, check=False)
    return joined([model, *(update.model for update in replies.values())])


@app.train
def train(model: bytes, ctx: redpoll.Context) -> redpoll.Update:
    x, y = ctx.cache[ctx.index]["train"]
    # A round's trees all correct the same errors, so they share one step.
    settings = SETTINGS | {"eta": ETA / ctx.clients}
    grown = xgboost.train(settings, xgboost.DMatrix(x, y), 1, xgb_model=booster(model))
    newest = grown[grown.num_boosted_rounds() - 1]
    return redpoll.Update(bytes(newest.save_raw("json")), samples=len(y))


@app.evaluate
def evaluate(model: bytes, ctx: redpoll.Context) -> redpoll.Score:
    x, y = ctx.cache[ctx.index]["held"]
    return redpoll.Score(len(y), {"auc": AUC(y, booster(model).inplace_predict(x))})
