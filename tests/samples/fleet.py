"""Samples of a manager's and a worker's folders, and of what a run and a worker say to each other.

The key and the tokens in them are of no manager but this one.
"""

import json
import shutil
import tempfile
from pathlib import Path

from fleets import Fleet
from helpers import command
from wire import Peer, message

APP = Path(__file__).with_name("app.py").read_text()
NOTHING_DONE = message(f1=1, f7=b"")


def ask(fleet, frame):
    """What the worker called `a` answers."""
    with Peer(fleet, fleet.admin) as peer, peer.stream("Lease") as session:
        session.ask(message(f4=message(f2="a")))
        return session.ask(frame)


def pose_as_a(fleet, answer):
    """Is the client of a new run, and gives the frame of its call."""
    run = fleet.run("--clients=a", "--rounds=1", "--config=x=5")
    with Peer(fleet, fleet.join) as peer:
        [frame] = peer.serve(peer.join("a", version="sample"), [answer])
    run.popen.wait(60)
    return frame


def make(sample):
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, APP) as fleet:
        call = pose_as_a(fleet, NOTHING_DONE)
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, APP) as fleet:
        fleet.start_manager()
        command("token", "issue", "manager/admin.url", "a", "--worker=a", "-oa.url", cwd=folder)
        fleet.worker("a", "--dir=worker", "--audit=audit.jsonl", "--kind=pi", url="a.url")
        frames = {"call": call.hex(), "answer": ask(fleet, call).hex()}
        Path(folder, "frames.json").write_text(json.dumps(frames, indent=1) + "\n")
        passing = shutil.ignore_patterns("*.log", "*.py", "*lock", "*scratch", "__pycache__")
        shutil.copytree(folder, sample / "fleet", ignore=passing)
