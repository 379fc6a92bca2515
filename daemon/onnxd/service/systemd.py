"""Speak to systemd, where it has started the daemon."""

import contextlib
import ctypes
import os
import socket
import time

_PR_CAP_AMBIENT, _CLEAR_ALL = 47, 4


def keep_capabilities_from_children() -> None:
    """The unit's CAP_LEASE is for the daemon alone, and bubblewrap refuses to start with it."""
    ctypes.CDLL(None).prctl(_PR_CAP_AMBIENT, _CLEAR_ALL, 0, 0, 0)


class Notifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watchdog_seconds = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
        self._ping_seconds = watchdog_seconds / 4
        self._pinged_at = 0.0

    def send(self, **fields: object) -> None:
        if not self._address:
            return
        lines = (f"{key}={' '.join(str(value).split())}" for key, value in fields.items())
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)

    def ping(self) -> None:
        if self._ping_seconds and time.monotonic() - self._pinged_at > self._ping_seconds:
            self._pinged_at = time.monotonic()
            self.send(WATCHDOG=1)
