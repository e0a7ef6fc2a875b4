"""Flower's fastest way over the network, a gRPC stream without TLS.

A client takes ADDRESS. The server takes ADDRESS MODEL CLIENTS ROUNDS, and prints a round's seconds.
"""

import logging
import os
import statistics
import sys
import time
from itertools import pairwise
from typing import Any

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_LOG_LEVEL="ERROR")

import flwr


def client(address: str) -> None:
    from flwr.compat.client.app import start_client

    class Echo(flwr.client.NumPyClient):
        def fit(self, parameters: Any, config: Any) -> Any:
            return parameters, 100, {}

    start_client(server_address=address, client=Echo().to_client(), insecure=True, max_wait_time=60)


def server(address: str, model: str, clients: int, rounds: int) -> None:
    from flwr.compat.server.app import start_server
    from safetensors.numpy import load_file

    ends: list[float] = []
    strategy = flwr.server.strategy.FedAvg(
        min_fit_clients=clients,
        min_available_clients=clients,
        fraction_evaluate=0,
        initial_parameters=flwr.common.ndarrays_to_parameters(list(load_file(model).values())),
        evaluate_fn=lambda *_: ends.append(time.perf_counter()),
    )
    start_server(server_address=address, config=flwr.server.ServerConfig(rounds), strategy=strategy)
    print(f"{statistics.median(b - a for a, b in pairwise(ends[1:])):f}")


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    if len(sys.argv) == 2:
        client(sys.argv[1])
    else:
        server(*sys.argv[1:3], *map(int, sys.argv[3:]))
