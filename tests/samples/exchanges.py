"""A sample of what coordinators, users, managers and workers say to each other, and of reports.

To make one: in `tests`, `python -m samples.exchanges samples/FOLDER`. Its keys protect nothing.

On a fleet, a stand-in joins in each worker's place. To record, the stand-in passes each request
on to a real worker. In a test, it gives the recorded answers.
"""

import contextlib
import gzip
import itertools
import json
import shutil
import signal
import struct
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import grpc
import redpoll
from fleets import Fleet, port_of
from helpers import ROOT, command, history, wait_until, write
from samples import stores
from wire import Peer, decoded, fields, message

# The samples hold the digests of these apps, so their text must not change.
APP = """
    import contextlib, numpy as np, redpoll

    app = redpoll.App(name="sample")
    app.init(lambda ctx: {"w": np.zeros(ctx.config.get("size", 2), np.float32), "n": np.array(0)})
    app.query(lambda value, ctx: {"sum": value + ctx.index}, name="add")
    app.query(lambda value, ctx: bytes(2000), name="large")
    app.function(lambda x, by=1: x * by, name="times")
    app.function(lambda: {}["key"], name="fail")

    @app.train
    def train(model, ctx):
        ctx.state["sum"] = total = ctx.state.get("sum", 0) + ctx.index + 1 + (ctx.extra or 0)
        step = (np.arange(model["w"].size, dtype=np.float32) % 7 + 1) * total / 8
        new = {"w": model["w"] + step, "n": model["n"] + 1}
        return redpoll.Update(new, 2, {"sum": total, "note": "no number"}, extra=ctx.extra)

    @app.evaluate
    def evaluate(model, ctx):
        return redpoll.Score(3, {"w": float(model["w"][0]), "pooled": redpoll.metrics.Sum(2)})
"""
OWN_ROUND = f"""{APP}
    @app.round
    def play(model, server):
        server.log("asked", server.ask("add", 5).sum()["sum"])
        if server.config.get("all"):
            own = redpoll.Each({{"a": 3}})
            server.log("each", server.train(model, extra=own, check=False).sum())
            server.log("scored", server.evaluate(model).metrics["w"])
            with contextlib.suppress(redpoll.Error):
                server.ask("large")
        replies = server.train(model, extra=2)
        server.log("extras", replies.sum())
        return replies.aggregate()
"""
# This is what `ctx.private.opacus` does, without the seconds that importing PyTorch takes.
RECORDS = """
    import numpy as np, redpoll

    app = redpoll.App()
    app.init(lambda ctx: {"w": np.zeros(2, np.float32)})

    @app.train
    def train(model, ctx):
        ctx.state["round"] = ctx.round
        steps = ctx.private._native.start(1.0, 2.0, 100, 10)
        steps.batch(100), steps.step(np.zeros(2))
        return {"w": model["w"] + 1}, 100
"""
FLOWER = """
    import numpy as np
    from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp

    client, server = ClientApp(), ServerApp()

    def answer(message, context):
        [x], by = message.content["arrays"].to_numpy_ndarrays(), message.content["config"]["by"]
        metrics = MetricRecord({"num-examples": 4, "first": float(x[0])})
        content = RecordDict({"arrays": ArrayRecord([x * by]), "metrics": metrics})
        return Message(content, reply_to=message)

    client.train()(answer), client.query()(answer)

    @server.main()
    def main(grid, context):
        arrays, [node] = ArrayRecord([np.ones(2, np.float32)]), grid.get_node_ids()
        for kind in "query", "train":
            content = RecordDict({"arrays": arrays, "config": ConfigRecord({"by": 3})})
            [reply] = grid.send_and_receive([Message(content, node, kind, group_id="g")])
            arrays = reply.content["arrays"]
        assert arrays.to_numpy_ndarrays()[0].tolist() == [9, 9]
"""
PROJECT = """
    [project]
    name = "sample"
    version = "1.0.0"

    [tool.flwr.app.components]
    serverapp = "app:server"
    clientapp = "app:client"
"""
SHIP = "--ship --identity=lead"
TRUST = "--apps=apps --approve-from=lead.txt"
CALL, END, OFFER = 3, 4, 5


@dataclass
class Case:
    """The flags of a run and of its workers. `cuts` says which exchanges break off, and where."""

    app: str
    run: str
    worker: str = "app.py"
    names: str = "a"
    cuts: dict = field(default_factory=dict)


CASES = {
    "offer": Case(APP, f"--rounds=1 {SHIP}", TRUST),
    "check": Case(APP, "--check"),
    "calls": Case(
        OWN_ROUND,
        f"--rounds=2 --config=all=1 --max-reply=1000 {SHIP} --same-code "
        "--keep-best=evaluate.w:min --deliver=best",
        "app.py --audit=audit.jsonl --save-model=saved.safetensors",
    ),
    "cuts": Case(
        APP,
        "--rounds=2 --config=size=1100 --compress=int8 --compress-down=int4",
        "app.py --save-model=saved.safetensors",
        cuts={0: "request", 2: "answer"},
    ),
    "asynchronous": Case(
        APP,
        "--rounds=2 --config=size=1100 --compress=topk:keep=0.1 --evaluate-every=0 "
        "--asynchronous=every=1,concurrency=1",
    ),
    "secure": Case(OWN_ROUND, "--rounds=1 --secure=colluders=0", names="ab"),
    "noised": Case(APP, "--rounds=1 --privacy=noise=4,clip=1,local=true --evaluate-every=0"),
    "records": Case(RECORDS, "--rounds=1"),
    "flower": Case(FLOWER, "--rounds=2", "."),
    "functions": Case(APP, "", "app.py --allow-code"),
}


def body_of(frame):
    return fields(frame).get(3, b"")


def step_of(request):
    """The step of a run's request, or None for any other request."""
    hook = fields(request).get(17)
    return None if hook is None else fields(hook).get(6, 0)


def is_ordered(request):
    """Whether and when a run sends the other requests depends on timing."""
    return step_of(request) in (None, CALL, END, OFFER)


def receive(session):
    """The next message, as one frame. If a field occurs twice, the second one counts."""
    frame = next(session.answers)
    body = first = body_of(frame)
    while len(body) < fields(frame).get(2, 0):
        body += body_of(next(session.answers))
    return frame if body == first else frame + message(f3=body)


def halved(frame):
    return frame + message(f3=body_of(frame)[: len(body_of(frame)) // 2])


class RealWorker:
    """A worker that listens, and a lease of it."""

    def __init__(self, fleet, name, flags):
        own = ["--listen=127.0.0.1:0", f"--name={name}", f"--dir={name}", "--kind=pi"]
        fleet.start("worker", *flags.split(), *own).says("is listening")
        url, certificate = (
            fleet.folder / name / x for x in ("admin.url", "manager/certificate.pem")
        )
        address = SimpleNamespace(port=port_of(url), certificate=certificate)
        self.session = fleet.enter_context(Peer(address, url)).stream("Lease")
        self.profile = fields(self.session.ask(message(f4=message(f3=b""))))[6]
        self.ids = itertools.count(1)

    def ask(self, request, cut=None):
        request += message(f1=next(self.ids))
        self.session.send(halved(request) if cut == "request" else request)
        return {"answer": b"" if cut == "request" else receive(self.session), "cut": cut}


def stand_in(peer, profile, answer, log):
    """Serves as the worker with this `profile`, until its manager or `peer` is gone."""
    with contextlib.suppress(grpc.RpcError):
        for summons in peer.unary("Join", message(f1=profile, f2=b"s" * 16)):
            with peer.stream("Attend") as session, contextlib.suppress(StopIteration):
                session.send(message(f5=summons)), session.send(message(f6=profile))
                while request := receive(session):
                    if 9 in fields(request):
                        continue  # A `cancel` has no answer.
                    log.append(exchange := {"request": request, **answer(request)})
                    frame = exchange["answer"] + message(f1=fields(request)[1])
                    if exchange["cut"] != "request":
                        session.send(halved(frame) if exchange["cut"] else frame)
                    if exchange["cut"]:
                        break


def use_functions(fleet):
    with fleet.connect() as manager, manager.request("pi", timeout=30) as worker:
        worker.upload(b"def double(x):\n    return 2 * x\n", "module.py")
        found = [worker.listdir(), worker.download("module.py").decode()]
        found.append(worker.load_module("module.py").get_function("double")(4))
        found.append(worker.get_function("times", timeout=30)(2, by=3))
        found.append(len(worker.time_evaluator("times", "cpu:0", 2, 3, 1, 1)(2).results))
        worker.remove("module.py")
        for fails in worker.get_function("fail"), lambda: worker.download("module.py"):
            try:
                fails()
            except (redpoll.Error, OSError) as error:
                found.append([type(error).__name__, getattr(error, "type", None)])
    return found


def start_run(fleet, name):
    flags = [f"--clients={','.join(CASES[name].names)}", *CASES[name].run.split()]
    return fleet.run(*flags, app="." if name == "flower" else "app.py")


def play(fleet, name, workers):
    """Plays a case with a stand-in for each `(profile, answer)` in `workers`.

    Gives each worker's exchanges, and what the coordinator or the user has made of the answers.
    """
    logs = {worker: [] for worker in workers}
    if name == "functions":
        fleet.start_manager()
    else:
        run = start_run(fleet, name)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as peers:
        for worker, (profile, answer) in workers.items():
            peer = peers.enter_context(Peer(fleet, fleet.join))
            pool.submit(stand_in, peer, profile, answer, logs[worker])
        if name == "functions":
            return logs, use_functions(fleet)
        if name == "offer":
            # The stand-in never says that it has approved the app, so the run would wait for good.
            wait_until(lambda: OFFER in (step_of(x["request"]) for x in logs["a"]), 30)
            return logs, None
        run.ends(0, 30)
    return logs, None if name == "check" else history(fleet.folder / "out")


def open_fleet(sample, name, folder="."):
    """A fleet in a folder that has the case's app, and the identity that signs it."""
    shutil.copytree(sample / "keys", folder, dirs_exist_ok=True)
    if name == "flower":
        write(Path(folder, "pyproject.toml"), PROJECT)
    return Fleet(folder, CASES[name].app if name in CASES else APP)


def save(path, content):
    """Writes compressed JSON, in which bytes are `{"hex": ...}`."""
    text = json.dumps(content, default=lambda x: {"hex": x.hex()}, indent=1)
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def load(path):
    text = gzip.decompress(path.read_bytes())
    return json.loads(text, object_hook=lambda x: bytes.fromhex(x["hex"]) if "hex" in x else x)


def files_in(folder, *patterns):
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def put(files, folder="."):
    """Writes the result of `files_in`. No reader sees half of a file."""
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, "draft").write_bytes(content)
        Path(folder, "draft").rename(Path(folder, name))


def record_case(sample, name, folder):
    case, files = CASES[name], {}
    with open_fleet(sample, name, folder) as fleet:

        def relay_to(worker):
            count = itertools.count()

            def relay(request):
                if step_of(request) == END:
                    # With its journal, a worker gives the same tickets and masks again.
                    files.update(files_in(folder, "a/*.key", "a/ledger", "a/journal/*/*"))
                return worker.ask(request, is_ordered(request) and case.cuts.get(next(count)))

            return worker.profile, relay

        workers = {x: relay_to(RealWorker(fleet, x, case.worker)) for x in case.names}
        logs, result = play(fleet, name, workers)
    profiles = {worker: profile for worker, (profile, _) in workers.items()}
    files |= files_in(folder, "saved.safetensors")
    return {"profiles": profiles, "exchanges": logs, "result": result, "files": files}


MANAGER_CALLS = [
    ("IssueToken", message(f1="for-b", f2="join", f3="b"), "Secret"),
    ("ListTokens", b"", "Tokens"),
    ("Summarize", b"", "Summary"),
    ("RevokeToken", message(f1="for-b"), "Nothing"),
    ("ListTokens", b"", "Tokens"),
    ("ReleaseName", message(f1="gone"), "Nothing"),
    ("Summarize", b"", "Summary"),
]


def ask_manager(fleet, calls):
    """The answers of a manager with a leased worker, an offline worker and a waiting request."""
    fleet.start_manager()
    with Peer(fleet, fleet.admin) as admin, Peer(fleet, fleet.join) as worker:

        def shows(number):
            return lambda: number in fields(next(admin.unary("Summarize")))

        with Peer(fleet, fleet.join) as gone:
            summonses = gone.join("gone")
        wait_until(shows(4))
        summonses = worker.join("a")
        # A stream ends when its object is dropped. Field 6 is a `lease_timeout` of 100 s.
        holder, waiter, session = (
            admin.stream("Lease"),
            admin.stream("Lease"),
            worker.stream("Attend"),
        )
        lease = message(
            f4=message(f1="fake", f4=4, f7="user") + struct.pack("<Bd", 6 << 3 | 1, 100)
        )
        holder.send(lease)
        session.send(message(f5=next(summonses))), session.send(message(f6=message(f1="a")))
        next(holder.answers)
        waiter.send(lease)
        wait_until(shows(3))
        return [next(admin.unary(method, request)) for method, request, _ in calls]


STORE_RUN = f"--clients=a --rounds=2 --config=size=1100 --compress-down=int8 --store=store {SHIP}"
STORE_WORKER = f"worker --name=a --store=store --audit=a.jsonl --save-model=a.safetensors {TRUST}"
OBJECTING_WORKER = "worker app.py --name=a --store=store --dir=b --budget=epsilon=1"
REFUSING_WORKER = "worker app.py --name=a --store=store --allow-config=other"


def stored(folder, space):
    """The values in one of a run's spaces, by their files' names."""
    found = {}
    for path in Path(folder).glob(f"store/values/train_{space}-*/*.value"):
        with contextlib.suppress(FileNotFoundError):
            found[path.name] = decoded(stores.content(path))
    return found


def has_objected(folder):
    return any(claim["details"].get("objection") for claim in stored(folder, "workers").values())


def revive(store):
    """A worker takes an offer only if the run has renewed its claim since the worker came."""
    stores.revive(store, time.time() + 60)


def record_store(sample, folder):
    """The store's files after a worker's objection, after a refusal, and after each reply."""
    states = []

    def keep():
        with tempfile.TemporaryDirectory() as copy:
            stores.keep(folder / "store", Path(copy, "store"))
            states.append(files_in(Path(copy), "store/**/*.value"))

    def visit(words, has_answered):
        visitor = fleet.start(*words.split())
        wait_until(has_answered)
        keep(), visitor.kill()
        for name in filter(is_a_workers, states[-1]):
            (folder / name).unlink()

    with open_fleet(sample, "store", folder) as fleet:
        run, worker, calls = fleet.start("run", "app.py", *STORE_RUN.split()), None, {}
        while not any(call["function"] == "end" for call in calls.values()):
            wait_until(lambda last=calls: stored(folder, "calls") not in ({}, last))
            run.popen.send_signal(signal.SIGSTOP)
            calls, replies = stored(folder, "calls"), stored(folder, "replies").keys()
            if worker is None:
                visit(OBJECTING_WORKER, lambda: has_objected(folder))
                visit(REFUSING_WORKER, lambda: stored(folder, "replies"))
                revive(folder / "store")
                worker = fleet.start(*STORE_WORKER.split())
            worker.popen.send_signal(signal.SIGCONT)
            wait_until(lambda last=replies: stored(folder, "replies").keys() - last)
            worker.popen.send_signal(signal.SIGSTOP)
            keep()
            run.popen.send_signal(signal.SIGCONT)
    return {"states": states, "files": files_in(folder, "a.safetensors")}


def is_a_workers(name):
    return "train_workers" in name or "train_replies" in name


FORK = ["--clients=a,b", "--workers=0", "--keep-every=1"]
REPORTS = [
    "sites-v1/out --audit=sites-v1/a.jsonl",
    "sites-v1/a",
    "privacy-v1/private/out",
    "privacy-v1/private/a",
    "fork",
]


def play_fork(folder):
    """A run whose history has `fork`, `reset_state` and `epsilon`."""
    write(Path(folder, "app.py"), RECORDS)
    command("run", "app.py", *FORK, "--rounds=1", "--out=parent", cwd=folder)
    more = ["--rounds=2", "--out=fork", "--fork=parent:1", "--reset-state=a"]
    command("run", "app.py", *FORK, *more, cwd=folder)
    return history(Path(folder, "fork"))


def reports(folder, targets):
    for name in "sites-v1", "privacy-v1":
        shutil.copytree(ROOT / "tests/samples" / name, Path(folder, name))
    return {x: json.loads(command("report", *x.split(), "--json", cwd=folder)) for x in targets}


def record(sample, name, folder):
    if name == "store":
        return record_store(sample, folder)
    if name == "manager":
        with Fleet(folder) as fleet:
            return {"calls": MANAGER_CALLS, "answers": ask_manager(fleet, MANAGER_CALLS)}
    if name == "reports":
        play_fork(folder)
        files = files_in(folder, "fork/**/*")
        return {"files": files, "reports": reports(folder, REPORTS)}
    return record_case(sample, name, folder)


if __name__ == "__main__":
    sample = Path(sys.argv[1]).absolute()
    if not sample.exists():
        (sample / "keys").mkdir(parents=True)
        shutil.copy(ROOT / "crates/redpoll-fleet/fleet.proto", sample)
        printed = command("identity", "--name=lead", "--dir=lead", cwd=sample / "keys")
        (sample / "keys/lead.txt").write_text(printed.splitlines()[-1] + "\n")
    for name in [*CASES, "store", "manager", "reports"]:
        if not (path := sample / f"{name}.json.gz").exists():
            with tempfile.TemporaryDirectory() as folder:
                save(path, record(sample, name, Path(folder)))
