"""Sums histograms that get finer in each round. It has no strategy and no model."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()


def ask(grid, nodes, kind, **config):
    content = RecordDict({"config": ConfigRecord(config)})
    replies = grid.send_and_receive([Message(content, node, kind) for node in nodes])
    return [reply.content["found"] for reply in replies if not reply.has_error()]


@app.main()
def main(grid, context):
    histograms = []
    for number in range(context.run_config["num-server-rounds"]):
        while len(nodes := list(grid.get_node_ids())) < context.run_config["min-nodes"]:
            time.sleep(0.06)
        found = ask(grid, nodes, "query", bins=2 + number)
        histograms.append(np.sum([one["ages"] for one in found], axis=0).tolist())
    wards = [one["busiest"] for one in ask(grid, nodes, "query.wards")]
    Path("result.json").write_text(json.dumps({"ages": histograms, "wards": wards}))
