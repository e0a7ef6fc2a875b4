"""Federated learning and computing for fleets of devices."""

from redpoll import _native, graph, partition, strategies
from redpoll._aggregate import Aggregator, aggregate
from redpoll._app import App, Context
from redpoll._errors import (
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
from redpoll._mapper import Mapper
from redpoll._run import Round, Run
from redpoll._runners import DaskRunner, LocalRunner, Runner, StoreRunner
from redpoll._update import Score, Update

__version__: str = _native.VERSION

__all__ = [
    "Aggregator",
    "App",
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
