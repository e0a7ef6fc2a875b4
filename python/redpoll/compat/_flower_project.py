"""Loads the app of a Flower project from its folder."""

import dataclasses
import functools
import importlib
import importlib.util
import sys
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from redpoll import _sources
from redpoll._app import App, Context
from redpoll._errors import BadValue


def load(folder: Path) -> App:
    """The app that has the project's clients, which is all that a worker needs."""
    return _load(folder)[0]


def load_with_server(
    folder: Path, config: dict[str, Any], rounds: int, seed: int, flags: Collection[str]
) -> tuple[App, Any]:
    """The app for a run with that config and last round, and its ServerApp's plan if it has one."""
    app, defaults, server = _load(folder)
    from redpoll.compat import _flower_records, _flower_server
    from redpoll.compat._flower_messages import ROUNDS

    given = _flower_records.flat(config)
    more = {ROUNDS: rounds} if ROUNDS in defaults and ROUNDS not in given else {}
    plan = None
    if server:
        command = _flower_server.Command(defaults | more | given, rounds, bool(more), seed, flags)
        plan = _flower_server.follow(app, lambda: _find(server), command, folder)
        known = ", ".join(defaults) or "none"
        plan.dropped += [
            f"--config sets {key!r}, which is not among the project's entries ({known})"
            for key in given
            if key not in defaults
        ]
    if more:
        _tell_clients(app, more)
    return app, plan


def _tell_clients(app: App, more: dict[str, Any]) -> None:
    """Adds `more` to each call's config. In the run's config, it would be stored as the user's."""
    hooks = dict(app._hooks)

    def instruct(name: str, ctx: Context) -> dict[str, Any]:
        return more | (hooks[name](ctx) if name in hooks else {})

    for name in ("instruct_train", "instruct_evaluate"):
        app._hooks[name] = functools.partial(instruct, name)
    if "init" in hooks:
        app.init(lambda ctx: hooks["init"](dataclasses.replace(ctx, config=ctx.config | more)))


def _load(folder: Path) -> tuple[App, dict[str, Any], str | None]:
    """The clients' app, the defaults of `run_config`, and where the ServerApp is."""
    file = folder / "pyproject.toml"
    try:
        project = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        settings = project["tool"]["flwr"]["app"]
        client = settings["components"]["clientapp"]
    except (FileNotFoundError, KeyError, TypeError):
        raise BadValue(
            f"{folder} is no Flower project: it needs a pyproject.toml with a clientapp under "
            "[tool.flwr.app.components]. For Redpoll's own app, give its file"
        ) from None
    except ValueError as error:
        raise BadValue(f"{file}: {error}") from None
    if importlib.util.find_spec("flwr") is None:
        raise BadValue("a Flower project needs Flower: pip install flwr")
    from redpoll.compat import _flower_records, flower

    sys.path.insert(0, str(folder))
    run_config = _flower_records.flat(settings.get("config", {}))
    version = str(project.get("project", {}).get("version", "1"))
    app = flower.app(_find(client), run_config, version=version)
    app._source, app._files = str(folder), _sources.of_project(folder)
    return app, run_config, settings["components"].get("serverapp")


def _find(reference: str) -> Any:
    module, _, path = reference.partition(":")
    if not path:
        raise BadValue(f"a component has the form module:name, and {reference!r} does not")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))
