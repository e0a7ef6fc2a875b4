"""Federated learning and computing for fleets of devices."""

from redpoll import _native, compat, device, graph, metrics, partition, privacy, strategies
from redpoll._aggregate import Aggregator, aggregate
from redpoll._app import App, Context
from redpoll._errors import (
    AccessDenied,
    BadFile,
    BadUpdate,
    BadValue,
    BudgetSpent,
    CannotConnect,
    CannotResume,
    Error,
    FleetError,
    KeyInUse,
    MissingKey,
    RemoteError,
    RoundFailed,
    RunError,
    SafeError,
    StoreError,
    Timeout,
    WorkerCrashed,
    WorkerLost,
)
from redpoll._files import load, save
from redpoll._functions import Measurement, get_include
from redpoll._mapper import Mapper
from redpoll._round import Round
from redpoll._run import Asynchronous, ClientCheck, Online, Run
from redpoll._runners import DaskRunner, FleetRunner, LocalRunner, Runner, StoreRunner
from redpoll._server import Each, Replies, Server
from redpoll._sessions import (
    ManagerSession,
    RemoteModule,
    WorkerSession,
    connect_manager,
    connect_worker,
)
from redpoll._terms import Privacy, Secure
from redpoll._update import Score, Update

__version__: str = _native.VERSION

__all__ = [
    "AccessDenied",
    "Aggregator",
    "App",
    "Asynchronous",
    "BadFile",
    "BadUpdate",
    "BadValue",
    "BudgetSpent",
    "CannotConnect",
    "CannotResume",
    "ClientCheck",
    "Context",
    "DaskRunner",
    "Each",
    "Error",
    "FleetError",
    "FleetRunner",
    "KeyInUse",
    "LocalRunner",
    "ManagerSession",
    "Mapper",
    "Measurement",
    "MissingKey",
    "Online",
    "Privacy",
    "RemoteError",
    "RemoteModule",
    "Replies",
    "Round",
    "RoundFailed",
    "Run",
    "RunError",
    "Runner",
    "SafeError",
    "Score",
    "Secure",
    "Server",
    "StoreError",
    "StoreRunner",
    "Timeout",
    "Update",
    "WorkerCrashed",
    "WorkerLost",
    "WorkerSession",
    "aggregate",
    "compat",
    "connect_manager",
    "connect_worker",
    "device",
    "get_include",
    "graph",
    "load",
    "metrics",
    "partition",
    "privacy",
    "save",
    "strategies",
]
