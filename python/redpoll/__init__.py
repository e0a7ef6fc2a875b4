"""Federated learning and computing for fleets of devices."""

from redpoll import _native, partition, strategies
from redpoll._aggregate import Aggregator, aggregate
from redpoll._app import App, Context
from redpoll._errors import (
    BadFile,
    BadUpdate,
    BadValue,
    CannotResume,
    Error,
    RoundFailed,
    RunError,
)
from redpoll._files import load, save
from redpoll._run import Round, Run
from redpoll._runners import LocalRunner, Runner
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
    "Error",
    "LocalRunner",
    "Round",
    "RoundFailed",
    "Run",
    "RunError",
    "Runner",
    "Score",
    "Update",
    "aggregate",
    "load",
    "partition",
    "save",
    "strategies",
]
