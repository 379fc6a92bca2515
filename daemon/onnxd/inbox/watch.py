"""Wake the scan when the inbox changes. Events decide nothing: they can be lost."""

from __future__ import annotations

import threading
from pathlib import Path

import structlog
from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

log = structlog.get_logger()


class Watcher(FileSystemEventHandler):
    def __init__(self, folder: Path, wake: threading.Event) -> None:
        self._folder, self._wake = folder, wake
        self._observer: BaseObserver | None = None
        self._inode: int | None = None

    def on_any_event(self, event: FileSystemEvent) -> None:
        if event.event_type not in ("opened", "closed_no_write"):  # Our own reads cause those.
            if event.event_type == "deleted" and event.src_path == str(self._folder):
                self._inode = None
            self._wake.set()

    def ensure(self) -> None:
        """Start watching, or start again if the folder is new: the old watch would stay silent."""
        self._folder.mkdir(parents=True, exist_ok=True)
        inode = self._folder.stat().st_ino
        if inode == self._inode:
            return
        self.stop()
        self._inode = inode
        try:
            observer = Observer()
            observer.schedule(self, str(self._folder), recursive=True)
            observer.start()
            self._observer = observer
        except OSError as error:
            log.warning("cannot watch the inbox, so only the timed scan sees it", error=str(error))

    def stop(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer.join()
            self._observer = None
