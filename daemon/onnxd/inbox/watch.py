"""Wake the scan when the inbox changes. Events decide nothing: they can be lost."""

import contextlib
import stat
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
        self._mode = 0o755

    def on_any_event(self, event: FileSystemEvent) -> None:
        if event.event_type not in ("opened", "closed_no_write"):  # Our own reads cause those.
            if event.event_type == "deleted" and event.src_path == str(self._folder):
                self._inode = None
            self._wake.set()

    def ensure(self) -> None:
        """Start watching, or start again if the folder is new: the old watch would stay silent."""
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir(parents=True)
            self._folder.chmod(self._mode)  # As it was, so that its group can still drop.
        status = self._folder.stat()
        inode, self._mode = status.st_ino, stat.S_IMODE(status.st_mode)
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
