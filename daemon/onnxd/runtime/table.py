"""The columns of a model of tables, and how a name that a person typed finds its column."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .records import OPTIONAL, Record


@dataclass(frozen=True, kw_only=True)
class Column(Record):
    # Empty if the model's columns have no names.
    name: str
    # The graph's input that holds it, among that input's other columns in their order. Empty if
    # the model does not read this column.
    input: str
    takes_gaps: bool = True
    # If the model refuses any other value: those that it takes.
    categories: tuple[Any, ...] | None = field(default=None, metadata=OPTIONAL)
    # Its categories that a file could otherwise mean as a gap, such as "NA" for North America.
    like_gaps: tuple[str, ...] | None = field(default=None, metadata=OPTIONAL)
    # Whether the library's answers to a narrower dtype are ones that the graph cannot give.
    needs_float64: bool | None = field(default=None, metadata=OPTIONAL)


@dataclass(frozen=True, kw_only=True)
class Table(Record):
    # In the order in which the model was given them.
    columns: tuple[Column, ...] = field(metadata={"records": Column})
    # What stands for a gap in an input of strings. In an input of floats, NaN does.
    gap_text: str = ""
    rows_per_batch: int = 64
    # Whether the graph has the optional input `dtypes`.
    reads_dtypes: bool | None = field(default=None, metadata=OPTIONAL)

    @property
    def has_names(self) -> bool:
        return all(column.name for column in self.columns)

    def columns_of(self, input_name: str) -> list[Column]:
        return [column for column in self.columns if column.input == input_name]


def _loose(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.strip().casefold())


def find_names(wanted: Sequence[str], given: Sequence[Any]) -> dict[str, int]:
    """The position in `given` of each wanted name that is there, and is there only once.

    A name may differ in its letter case and punctuation, since LightGBM and skl2onnx write "a b" as
    "a_b".
    """
    exact, loose, taken = defaultdict(list), defaultdict(list), set(wanted)
    for position, name in enumerate(map(str, given)):
        exact[name].append(position)
        if name not in taken:
            loose[_loose(name)].append(position)
    rivals = defaultdict(list)
    for name in taken - exact.keys():
        rivals[_loose(name)].append(name)
    found = {}
    for name in wanted:
        positions = exact.get(name)
        if not positions and len(rivals[_loose(name)]) == 1:
            positions = loose.get(_loose(name))
        if positions and len(positions) == 1:
            found[name] = positions[0]
    return found
