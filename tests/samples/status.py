"""Makes `status-v1`: a failed run's `status.json` with its history, and a running run's line.

Run it in an empty folder, with the folder to write as its argument.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import redpoll

app = redpoll.App()


@app.train
def train(model, ctx):
    if ctx.round == 2 and ctx.client == "b":
        line = json.loads(Path("out/resume/scratch/status").read_text().splitlines()[0])
        line["process"] = ["another machine", 1]
        Path(sys.argv[1], "live").write_text(json.dumps(line) + "\n")
        raise redpoll.SafeError("no data")
    return model, 1


if __name__ == "__main__":
    Path(sys.argv[1], "failed").mkdir(parents=True)
    settings = {"model": np.zeros(1), "config": {"lr": 0.1}, "runner": redpoll.LocalRunner(0)}
    try:
        list(redpoll.Run(app, ["a", "b"], out="out", **settings).rounds(5))
    except redpoll.RoundFailed:
        for name in ("status.json", "rounds.jsonl"):
            shutil.copy(Path("out", name), Path(sys.argv[1], "failed"))
