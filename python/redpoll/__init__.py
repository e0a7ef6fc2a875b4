"""Federated learning and computing for fleets of devices."""

from redpoll import _native, device, graph, partition, strategies
from redpoll._aggregate import Aggregator, aggregate
from redpoll._app import App, Context
from redpoll._errors import (
    AccessDenied,
    CannotConnect,
    FleetError,
    RemoteError,
    WorkerCrashed,
    WorkerLost,
    BadFile,
    BadUpdate,
    BadValue,
    CannotResume,
    Error,
    KeyInUse,
    MissingKey,
    RoundFailed,
    RunError,
    StoreError,
    Timeout,
)
from redpoll._files import load, save
from redpoll._functions import Measurement, get_include
from redpoll._sessions import ManagerSession, RemoteModule, WorkerSession, connect_manager, connect_worker
from redpoll._mapper import Mapper
from redpoll._run import Round, Run
from redpoll._runners import DaskRunner, FleetRunner, LocalRunner, Runner, StoreRunner
from redpoll._update import Score, Update

__version__: str = _native.VERSION

__all__ = [
    "Aggregator",
    "App",
    "AccessDenied",
    "CannotConnect",
    "FleetError",
    "RemoteError",
    "WorkerCrashed",
    "WorkerLost",
    "Measurement",
    "get_include",
    "ManagerSession",
    "RemoteModule",
    "WorkerSession",
    "connect_manager",
    "connect_worker",
    "FleetRunner",
    "device",
    "BadFile",
    "BadUpdate",
    "BadValue",
    "CannotResume",
    "Context",
    "DaskRunner",
    "Error",
    "KeyInUse",
    "LocalRunner",
    "Mapper",
    "MissingKey",
    "Round",
    "RoundFailed",
    "Run",
    "RunError",
    "Runner",
    "Score",
    "StoreError",
    "StoreRunner",
    "Timeout",
    "Update",
    "aggregate",
    "graph",
    "load",
    "partition",
    "save",
    "strategies",
]
