"""Lets threads move large values one at a time, so that they don't pile up on the way."""

import math
import threading
import time


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._ends: dict[object, float] = {}

    def take(self, holder: object, seconds: float) -> None:
        """Waits for a turn, which lapses after `seconds`: its worker may have frozen."""
        with self._changed:
            while (left := max(self._ends.values(), default=0) - time.monotonic()) > 0:
                self._changed.wait(min(left, seconds))
            self._ends[holder] = time.monotonic() + seconds

    def keep(self, holder: object) -> None:
        """Has the turn last until it is given back."""
        with self._changed:
            if holder in self._ends:
                self._ends[holder] = math.inf

    def give_back(self, holder: object) -> None:
        with self._changed:
            self._ends.pop(holder, None)
            self._changed.notify_all()
