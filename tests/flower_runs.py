"""Runs a Flower project in this process: under Redpoll's command, or under Flower's own code."""

import contextlib
import copy
import importlib
import io
import logging
import re
import sys
import tomllib
from pathlib import Path
from unittest import mock

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.config import flatten_dict
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from helpers import write
from redpoll import _native

APPS = Path(__file__).parent / "flower_apps"


def small_project(client, server):
    Path("project").mkdir(exist_ok=True)
    write("project/its_client.py", client), write("project/its_server.py", server)
    settings = """
        [tool.flwr.app.components]
        serverapp = "its_server:app"
        clientapp = "its_client:app"
        [tool.flwr.app.config]
        num-server-rounds = 30
        private = true
    """
    return Path(write("project/pyproject.toml", settings)).parent


@contextlib.contextmanager
def imported_anew(folder):
    """Forgets the project's modules afterwards, as a new process would. Flower's stay loaded."""
    with (
        mock.patch.object(sys, "path", [str(Path(folder).absolute()), *sys.path]),
        mock.patch.object(sys, "argv", sys.argv.copy()),
        mock.patch.object(sys, "dont_write_bytecode", True),
        # Flower's handler holds the stream that an earlier test has captured.
        mock.patch.object(logging.getLogger("flwr"), "disabled", True),
        # Flower collects garbage when it empties a record, which is slow in a process this large.
        mock.patch("gc.collect"),
    ):
        importlib.invalidate_caches()
        try:
            yield
        finally:
            for file in Path(folder).glob("*.py"):
                sys.modules.pop(file.stem, None)


def under_redpoll(capfd, verb, folder, *flags, status=0):
    """Gives all that the command has printed. A process would spend seconds on importing Flower."""
    logged = io.StringIO()
    handlers = [logging.StreamHandler(logged)]
    with (
        imported_anew(folder),
        mock.patch.object(logging.getLogger("redpoll"), "handlers", handlers),
    ):
        found = _native.cli([verb, str(folder), "--workers=0", *flags])
    printed = "".join(capfd.readouterr()) + logged.getvalue()
    assert found == status, printed
    return printed


def warnings(printed):
    return re.findall("^warning: (.*)", printed, re.M)


class SimpleGrid:
    """Calls a ClientApp for each message, in the order of the nodes."""

    run = Run.create_empty(1)

    def __init__(self, client_app, clients, run_config):
        self.client_app = client_app
        self.contexts = {
            100 + index: Context(
                1,
                100 + index,
                {"partition-id": index, "num-partitions": clients},
                RecordDict(),
                run_config,
            )
            for index in range(clients)
        }

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout=None):
        return list(map(self.reply, sorted(messages, key=lambda it: it.metadata.dst_node_id)))

    def reply(self, message):
        try:
            context = self.contexts[message.metadata.dst_node_id]
            return self.client_app(copy.deepcopy(message), context)
        except Exception as error:
            return Message(Error(2, str(error)), reply_to=message)


def under_flower(folder, clients, rounds, config=()):
    """Runs the project's ServerApp with none of Redpoll's code."""
    settings = tomllib.loads(Path(folder, "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    run_config = flatten_dict(settings["config"]) | {"num-server-rounds": rounds} | dict(config)
    identity = mock.patch.multiple(TaskIdentity, _task_id=1, _run_id=1, _node_id=1)
    with imported_anew(folder), identity:
        server, client = (
            importlib.import_module(settings["components"][name].partition(":")[0]).app
            for name in ("serverapp", "clientapp")
        )
        grid = SimpleGrid(client, clients, run_config)
        server(grid, Context(1, 1, {}, RecordDict(), run_config))
