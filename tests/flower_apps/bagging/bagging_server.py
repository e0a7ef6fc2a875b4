"""Runs one of Flower's strategies for XGBoost, and then saves the trees."""

import random
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedXgbBagging, FedXgbCyclic

app = ServerApp()


@app.main()
def main(grid, context):
    # The order of the cycle is then the same under Flower.
    random.seed(7)
    strategy = FedXgbBagging() if context.run_config["method"] == "bagging" else FedXgbCyclic()
    no_trees = ArrayRecord([np.zeros(0, np.uint8)])
    result = strategy.start(grid, no_trees, context.run_config["num-server-rounds"])
    Path("result.json").write_bytes(result.arrays["0"].numpy().tobytes())
