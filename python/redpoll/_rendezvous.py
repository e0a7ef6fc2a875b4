"""Gives the processes of one client a rendezvous that is on loopback, and serves round after round.

PyTorch's store has no authentication, and listens on every interface unless it is given a socket.
It also outlives `destroy_process_group` while any module refers to the group, and the next group
would then read the old one's addresses from it.
"""

import itertools
import os
import socket
from types import ModuleType
from typing import Any

from redpoll._on_import import OnImport


def prepare() -> None:
    """Replaces PyTorch's rendezvous store for good, if this client has several processes."""
    if os.environ.get("TORCHELASTIC_RUN_ID") == "redpoll":
        OnImport({"torch.distributed.rendezvous": _replace_store}).__enter__()


def _replace_store(rendezvous: ModuleType) -> None:
    make, port = rendezvous.TCPStore, int(os.environ["MASTER_PORT"])
    # All ranks start the same groups, since they are replaced together if one fails.
    groups = itertools.count()
    shared: list[Any] = []

    def store(*positional: Any, **named: Any) -> Any:
        from torch.distributed import PrefixStore

        if named.get("port") != port:
            return make(*positional, **named)
        if not shared:
            if named.get("is_master"):
                named["master_listen_fd"] = socket.create_server(("127.0.0.1", port)).detach()
            shared.append(make(*positional, **named))
        return PrefixStore(f"redpoll-{next(groups)}", shared[0])

    vars(rendezvous)["TCPStore"] = store
