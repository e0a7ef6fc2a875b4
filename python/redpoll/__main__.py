"""The `redpoll` command."""

import sys

from redpoll import _native
from redpoll._calls import print_by_line


def main() -> int:
    print_by_line()
    try:
        return _native.cli(sys.argv[1:])
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
