"""One way to call a source, such as its forward pass, with the graphs that offer that call."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from onnxd.messages import Bundle, ChosenTask, Export
from onnxd.worker.export.source import Source
from onnxd.worker.reference.probes import Probe, Reference, Run
from onnxd.worker.samples.split import Splits

# The name of a way to write the graphs, and the function that does it.
Attempt = tuple[str, Callable[[], None]]


@dataclass
class GraphSummary:
    opset: int = 0
    ir_version: int = 0
    operators: Counter[str] = field(default_factory=Counter)
    attention_blocks: int = 0
    openvino_fault: str = ""
    centres_an_input: bool = False


class EntryPoint(ABC):
    """verification.py calls these methods in the order in which they stand, for each attempt."""

    # These hold for the last attempt, once `open` has returned.
    task: ChosenTask
    bundle: Bundle
    summary: GraphSummary
    tolerance: float

    def __init__(self, request: Export, source: Source) -> None:
        self.request, self.source = request, source
        self.notes: list[str] = []
        self.splits = Splits()
        # See the fields of Exported that have these names.
        self.row_size = self.wide_batch = 0

    @abstractmethod
    def attempts(self) -> Iterator[Attempt]:
        """Export keeps the first whose graphs verify."""

    @abstractmethod
    def open(self) -> tuple[Reference, Run]:
        """The source's answers on the probes, and the same call on the graphs just written."""

    def harmless_variant(self) -> tuple[str, Run] | None:
        """As that of a Source, from which a noisy output gets a wider tolerance."""
        return None

    @abstractmethod
    def awkward_probes(self, reference: Reference) -> Iterator[Probe]:
        """Inputs that an exporter may get wrong. Candidates are not verified on these."""

    def excuses(self, probe: Probe) -> bool:
        """Whether a graph may rightly differ from the source on this awkward probe."""
        return False

    @abstractmethod
    def sample_probes(self, reference: Reference) -> Iterator[Probe]:
        """The samples that are not among the reference's probes. The caller may stop early."""

    def study(self, reference: Reference, run: Run) -> None:  # noqa: B027
        """Learn from the verified graphs what the search needs to know."""

    @abstractmethod
    def serve(self, reference: Reference) -> dict[str, Any]:
        """The settings of the task's method, of which `reference` gets a call for the proof.

        It also notes in `task` what the method was compared with.
        """

    def place(self) -> None:  # noqa: B027
        """Move the graphs into the portable folder, once every entry point has been verified."""

    @abstractmethod
    def give_up(self, errors: dict[str, str], first_error: Exception) -> None:
        """Every attempt has failed. Raise, unless the version can do without this entry point."""
