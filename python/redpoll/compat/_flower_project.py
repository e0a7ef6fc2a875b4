"""The app in a Flower project's folder."""

import functools
import importlib
import importlib.util
import sys
import tomllib
from pathlib import Path
from typing import Any

from redpoll._app import App
from redpoll._errors import BadValue


def load(folder: Path) -> App:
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
    from redpoll.compat import _flower_records, _flower_server, flower

    sys.path.insert(0, str(folder))
    run_config = _flower_records.flat(settings.get("config", {}))
    version = str(project.get("project", {}).get("version", "1"))
    app = flower.app(_find(client), run_config, version=version)
    if server := settings["components"].get("serverapp"):
        # Only the coordinator imports it.
        _flower_server.follow(app, lambda: _find(server), run_config)
    app._source = str(folder)
    return app


def _find(reference: str) -> Any:
    module, _, path = reference.partition(":")
    if not path:
        raise BadValue(f"a component has the form module:name, and {reference!r} does not")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))
