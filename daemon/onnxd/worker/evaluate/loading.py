"""Open a runnable, and call it as its `call` field says."""

import copy
import time
from typing import Self

from onnxd.messages import Runnable, StageError, Startup
from onnxd.runtime import OpenOptions
from onnxd.runtime.streams import Streams
from onnxd.worker import sessions, tasks
from onnxd.worker.evaluate.adapter import Adapter
from onnxd.worker.reference.probes import Reference, Run
from onnxd.worker.values import Values


class Loaded:
    """Only with `spinning` do its threads go on spinning after a run, as they do for a user."""

    def __init__(
        self,
        runnable: Runnable,
        task: str,
        spinning: bool = False,
        options: OpenOptions | None = None,
    ) -> None:
        session = runnable.session if spinning else sessions.without_spinning(runnable.session)
        began = time.perf_counter()
        self.model = model = sessions.open_model(runnable.bundle.main, session, options)
        self._load_ms = (time.perf_counter() - began) * 1000
        self.adapter: Adapter | None = None
        self.run: Run = tasks.load(task).drive(model)
        if runnable.call == "session" and self.run == model.run:
            self.run = model.engine.bare_call()
        elif runnable.call == "adapted":
            self.adapter = Adapter(model, Reference.load())
            self.run = self.adapter.run
            if not self.adapter.fits():
                raise StageError("incompatible", "It fails on these inputs.", "")

    def whole(self) -> Self:
        """The same model without its streams. That takes no second load."""
        if not isinstance(self.model.engine, Streams):
            return self
        twin = copy.copy(self)
        twin.model = copy.copy(self.model)
        twin.model.engine, twin.run = self.model.engine.whole, twin.model.run
        return twin

    def first_run(self, feeds: Values) -> Startup:
        began = time.perf_counter()
        self.run(feeds)
        return Startup(self._load_ms, (time.perf_counter() - began) * 1000)
