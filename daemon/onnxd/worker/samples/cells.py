"""Read a table's cells as numbers, with one decimal mark for the whole file."""

import math
import re
from collections.abc import Iterable
from typing import Any

# As pandas and spreadsheets write a gap.
_GAPS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "NaN", "nan"])
_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "+inf": math.inf, "-inf": -math.inf}
_WORDS |= dict.fromkeys(map(str.lower, _GAPS), math.nan)
# Besides the mark that is not the decimal one, spaces and apostrophes separate thousands.
_SEPARATORS = {".": ", '\u2019\xa0\u202f", ",": ". '\u2019\xa0\u202f"}
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{separators}]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?"
    )
    for mark, separators in _SEPARATORS.items()
}


def is_gap(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in _GAPS
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _reading(text: str, mark: str) -> float | None:
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _WORDS:
        return _WORDS[text]
    if not _NUMBERS[mark].fullmatch(text):
        return None
    return float(re.sub(f"[{_SEPARATORS[mark]}]", "", text).replace(mark, "."))


def could_be_number(text: str) -> bool:
    return any(_reading(text, mark) is not None for mark in _NUMBERS)


def decimal_mark(cells: Iterable[Any], delimiter: str) -> str | None:
    """The mark of the first cell that can be read only one way, such as "0,5" or "1,234.5".

    Without such a cell, a point in "52.000" is taken for the decimal mark, except between
    semicolons, which go with decimal commas. None means that cells like this stay in doubt.
    """
    has_comma = False
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
            marks = [mark for mark in _NUMBERS if _reading(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
            has_comma = has_comma or (bool(marks) and "," in cell)
    return None if has_comma or delimiter == ";" else "."


def number(cell: Any, mark: str | None) -> float:
    """Raise ValueError with a clause that says why the cell is no number."""
    if cell is None:
        return math.nan
    if isinstance(cell, int | float):
        return float(cell)
    # A Decimal from Parquet has a point, whatever the file's strings have.
    marks = list(mark or _NUMBERS) if isinstance(cell, str) else ["."]
    first, *others = (_reading(str(cell), each) for each in marks)
    if first is None:
        if could_be_number(str(cell)):
            raise ValueError(f'although earlier cells have "{mark}" as their decimal mark')
        raise ValueError("which is no plain number")
    if others and others[0] != first and not math.isnan(first):
        raise ValueError("where the mark could be a decimal one or separate thousands")
    return first
