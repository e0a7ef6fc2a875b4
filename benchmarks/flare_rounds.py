"""NVIDIA FLARE's simulator, with a process for each client, over TCP without TLS.

It takes CLIENTS ROUNDS, works in the current folder, and prints a round's seconds. The model has
the size of ResNet-18. FLARE may listen on every interface, so this runs only where loopback is the
only one.
"""

import statistics
import sys
from itertools import pairwise
from pathlib import Path

import psutil

CLIENT = """
import time
import nvflare.client as flare

flare.init()
while flare.is_running():
    received = flare.receive()
    with open({arrivals!r}, "a") as file:
        file.write(f"{{received.current_round}} {{time.time()}}\\n")
    flare.send(flare.FLModel(params=received.params, meta={{"NUM_STEPS_CURRENT_ROUND": 100}}))
"""
# FLARE builds the model from its class, which has to be in a module.
NETWORK = """
import torch

class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.randn(585_000) for _ in range(20))
"""


def round_seconds(clients: int, rounds: int) -> float:
    folder = Path.cwd()
    arrivals = folder / "arrivals"
    Path("client.py").write_text(CLIENT.format(arrivals=str(arrivals)))
    Path("network.py").write_text(NETWORK)
    sys.path.insert(0, str(folder))

    from network import Network
    from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
    from nvflare.client.config import ExchangeFormat
    from nvflare.recipe import SimEnv

    recipe = FedAvgRecipe(
        model=Network(),
        min_clients=clients,
        num_rounds=rounds,
        train_script="client.py",
        server_expected_format=ExchangeFormat.PYTORCH,
    )
    workspace = str(folder / "workspace")
    recipe.execute(
        SimEnv(
            num_clients=clients, num_threads=clients, workspace_root=workspace, log_config="ERROR"
        )
    )
    lines = [line.split() for line in arrivals.read_text().splitlines()]
    assert len(lines) == clients * rounds, "some clients missed a round"
    # When each round's model reached its last client. The first round includes starting them.
    times = list({number: float(time) for number, time in lines}.values())
    return statistics.median(b - a for a, b in pairwise(times[1:]))


if __name__ == "__main__":
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        sys.exit("run this in a network namespace that has only loopback")
    print(f"a round takes {round_seconds(*map(int, sys.argv[1:])):f} s")
