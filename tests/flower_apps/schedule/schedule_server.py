"""FedAdagrad with a learning rate that decays, which notes its best round and saves its results."""

import json
import os
import random
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdagrad, Result

app = ServerApp()


class Decaying(FedAdagrad):
    def configure_train(self, server_round, arrays, config, grid):
        if server_round % 2 == 0:
            config["lr"] *= 0.5
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round, replies):
        # A test leaves such a file, with a signal or nothing, to end the server late in a round.
        if (mark := Path(f"fail in {server_round}")).exists():
            signal = mark.read_text()
            mark.unlink()
            if signal:
                os.kill(os.getpid(), int(signal))
            raise RuntimeError("the test has asked for this")
        return super().aggregate_evaluate(server_round, replies)


class WithOwnStart(Decaying):
    def start(self, grid, initial_arrays, num_rounds, train_config, evaluate_fn):
        result, arrays = Result(), initial_arrays
        evaluate_fn(0, arrays)
        for number in range(1, num_rounds + 1):
            sent = self.configure_train(number, arrays, train_config, grid)
            arrays, _ = self.aggregate_train(number, grid.send_and_receive(sent))
            sent = self.configure_evaluate(number, arrays, ConfigRecord(), grid)
            metrics = self.aggregate_evaluate(number, grid.send_and_receive(sent))
            result.arrays, result.evaluate_metrics_clientapp[number] = arrays, metrics
            evaluate_fn(number, arrays)
        return result


@app.main()
def main(grid, context):
    # The clients that it picks are then the same under Flower.
    random.seed(7)
    distances = []

    def test(number, arrays):
        distances.append(float(np.abs(arrays["w"].numpy() - [1, 2, 3]).sum()))
        return MetricRecord({"distance": distances[-1]})

    kind = WithOwnStart if context.run_config["own-start"] else Decaying
    result = kind(fraction_train=0.7, eta=0.5).start(
        grid=grid,
        initial_arrays=ArrayRecord({"w": Array(np.zeros(3, np.float32))}),
        num_rounds=context.run_config["num-server-rounds"],
        train_config=ConfigRecord({"lr": context.run_config["learning-rate"]}),
        evaluate_fn=test,
    )
    losses = [metrics["loss"] for metrics in result.evaluate_metrics_clientapp.values()]
    saved = {"w": result.arrays["w"].numpy().tolist(), "losses": losses, "distances": distances}
    Path("result.json").write_text(json.dumps(saved))
