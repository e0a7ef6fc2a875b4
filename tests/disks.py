"""A real file system that a test can fill or make read-only, in a mount namespace of its own."""

import contextlib
import subprocess
from pathlib import Path

from helpers import REDPOLL, run, started


class SmallDisk(contextlib.ExitStack):
    """It is at `path` for commands that start with `prefix`, and at `seen` for the test itself."""

    def __init__(self, path, megabytes=16):
        super().__init__()
        self.path, self.megabytes = Path(path).absolute(), megabytes

    def __enter__(self):
        self.path.mkdir()
        script = f'mount -t tmpfs -o size={self.megabytes}m disk "$0" && echo && exec cat'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(
            started(["unshare", "-rm", "sh", "-c", script, self.path], **pipes)
        )
        assert holder.stdout.readline(), "the tests need user namespaces: unshare -rm must work"
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        self.prefix = [*enter, "env", f"--chdir={Path.cwd()}"]
        self.redpoll = [*self.prefix, *REDPOLL]
        self.seen = Path(f"/proc/{holder.pid}/root{self.path}")
        return self

    def fill(self, leaving=0):
        """Takes all room, but for so many bytes."""
        with (self.seen / "filler").open("wb", buffering=0) as file:
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(1 << 16))
            file.truncate(file.tell() - leaving)

    def make_room(self):
        (self.seen / "filler").unlink()

    def make_read_only(self):
        run([*self.prefix, "mount", "-o", "remount,bind,ro", self.path])
