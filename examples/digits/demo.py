"""Trains app.py federated, and compares that with each client alone and with pooled data."""

import argparse
import hashlib
import shutil
import time
from pathlib import Path

import numpy as np
import redpoll
from app import Samples, accuracy, app, fit, init, split

CLIENTS, ROUNDS = 10, 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, help="worker processes (default: one a core)")
    workers = parser.parse_args().workers

    data = split(CLIENTS, seed=0)
    print(f"{CLIENTS} clients hold", ", ".join(str(len(y)) for _, y in data.clients), "images")

    # A run would go on from what its folder holds, and the demo is to start anew.
    out = Path("runs/demo")
    shutil.rmtree(out, ignore_errors=True)
    start = time.perf_counter()
    run = redpoll.Run(app, clients=CLIENTS, out=out, runner=redpoll.LocalRunner(workers))
    for r in run.rounds(ROUNDS):
        if r.number == 1 or r.number % 10 == 0:
            print(f"round {r.number:2}  accuracy {r.metrics['test.accuracy']:.1%}")
    seconds = time.perf_counter() - start

    def alone(samples: Samples) -> float:
        model = init(redpoll.Context())
        fit(model, samples, epochs=2 * ROUNDS, seed=0)
        return accuracy(model, data.held_out)

    images, labels = zip(*data.clients, strict=True)
    print(f"\naccuracy on {len(data.held_out[1])} held-out images")
    print(f"  best client alone  {max(map(alone, data.clients)):.1%}")
    print(f"  federated          {accuracy(run.model, data.held_out):.1%}  ({seconds:.1f} s)")
    print(f"  pooled data        {alone((np.concatenate(images), np.concatenate(labels))):.1%}")
    path = out / "model.safetensors"
    print(f"\n{path}  sha256 {hashlib.sha256(path.read_bytes()).hexdigest()}")


if __name__ == "__main__":
    main()
