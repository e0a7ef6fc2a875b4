"""A study whose app lies in `study/`, with a helper, and whose sites meet it in any way."""

import json
import os
import re
from pathlib import Path

from fleets import Fleet
from helpers import command, wait_until, write

APP = """
    import os, time
    from pathlib import Path
    import numpy as np, redpoll
    import helper

    def note(what):
        with open(os.environ.get("WHO", "lead") + ".ran", "a") as file:
            print(what, file=file)

    note("import")
    app = redpoll.App(name="sepsis")
    app.init(lambda ctx: {"w": np.zeros(3, np.float32)})
    app.query(lambda code, ctx: eval(code or "1"), name="count")
    app.query(lambda _, ctx: "all patients", name="dump")

    @app.setup
    def setup(ctx):
        note("setup")
        exec(ctx.config.get("in_setup", ""))

    @app.train
    def train(model, ctx):
        note(f"train {ctx.round} {helper.STEP}")
        exec(ctx.config.get("in_train", ""))
        while Path(f"{ctx.client}-{ctx.round}.hold").exists():
            time.sleep(0.01)
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        metrics = {"calls": ctx.state["calls"], **eval(ctx.config.get("metrics", "{}"))}
        new = {"w": model["w"] + helper.STEP * ctx.state["calls"]}
        return redpoll.Update(new, ctx.config.get("samples", 50), metrics)

    @app.evaluate
    def evaluate(model, ctx):
        error = abs(float(model["w"][0]) - ctx.config.get("target", 0))
        return redpoll.Score(ctx.config.get("held_out", 50), {"error": error})
"""


def write_app(folder="study", step=1, app=APP):
    Path(folder).mkdir(parents=True, exist_ok=True)
    write(f"{folder}/app.py", app)
    # Python would not notice an edit of the same size within the same second.
    write(f"{folder}/helper.py", f"STEP = {step}\n" + "#" * step)
    return f"{folder}/app.py"


def ran(who):
    """What of the app has run at `who`."""
    path = Path(f"{who}.ran")
    return path.read_text().splitlines() if path.exists() else []


def offers(name):
    return json.loads(command("apps", "list", f"{name}-apps", "--json"))


def audit_of(name):
    return [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()]


def report_of(*arguments):
    return json.loads(command("report", "--json", *arguments))


class Study(Fleet):
    """`way` is "listen", "manager" or "store"."""

    def __init__(self, way="listen"):
        super().__init__()
        self.way = way
        write_app()
        if way == "manager":
            self.start_manager()

    def play(self, *flags, out="out", app="study/app.py", verb=("run",), **options):
        if self.way == "listen" and verb == ("run",):
            return self.run(*flags, out=out, app=app, **options)
        meets = {"listen": "--listen=127.0.0.1:0", "store": "--store=store"}
        meets = meets.get(self.way, f"--manager={self.admin}")
        return self.start(verb[0], app, *verb[1:], meets, f"--out={out}", *flags, **options)

    def site(self, name, *flags):
        """Starts a worker, whose app says at `name` what it has run."""
        meets = "--store=store" if self.way == "store" else f"--join={self.join}"
        return self.start("worker", meets, f"--name={name}", *flags, env=at(name))

    def receiver(self, name, *flags):
        return self.site(name, f"--apps={name}-apps", *flags)


def at(name):
    return {**os.environ, "WHO": name}


def shipped_by(run):
    return run.says(r"shipping app ([0-9a-f]{64})")[1]


def approve(name, digest):
    wait_until(Path(f"{name}-apps", digest).exists)
    command("apps", "approve", f"{name}-apps", digest[:8])


def rows_of(check):
    """The table of `--check`, without its digests."""
    step = r" +(yes|no|-)"
    return {name: " ".join(steps) for name, *steps in re.findall(rf"(?m)^(\S+){step * 4}", check)}
