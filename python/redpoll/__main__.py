"""The `redpoll` command."""

import os
import signal
import sys

from redpoll import _native
from redpoll._calls import print_by_line


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which stops the command as Ctrl-C does."""


def _stop_on_sigterm() -> None:
    command = os.getpid()

    def stop(*_: object) -> None:
        # A second SIGTERM ends the process at once. In a hook's fork, the first one does.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != command:
            signal.raise_signal(signal.SIGTERM)
        raise _Terminated

    signal.signal(signal.SIGTERM, stop)


def main() -> int:
    print_by_line()
    try:
        _stop_on_sigterm()
        return _native.cli(sys.argv[1:])
    except KeyboardInterrupt as stop:
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT).value


if __name__ == "__main__":
    sys.exit(main())
