"""Find the columns of a LightGBM model's pandas categories, whose places it does not record."""

import re
from collections.abc import Sequence
from typing import Any

from onnxd.messages import StageError


def categorical_features(text: str) -> list[int]:
    listed = re.search(r"\[categorical_feature: ([\d,]*)\]", text)
    return sorted(map(int, re.findall(r"\d+", listed[1] if listed else "")))


def pandas_categories(text: str, lists: Sequence[Sequence[Any]]) -> dict[int, list[Any]]:
    """The categories by feature. They are usually those of the categorical features, in order.

    But an ordered category is no such feature, and `categorical_feature` may name other columns.
    """
    if not lists:
        return {}
    categorical = categorical_features(text)
    # For each feature: "[lowest:highest]", or the codes of its categories, or "none".
    infos = re.findall(r"feature_infos=(.*)", text)[0].split()
    if len(lists) == len(categorical):
        found = dict(zip(categorical, map(list, lists), strict=True))
        if all(_fits(infos, index, known) for index, known in found.items()):
            return found
    raise StageError(
        "no-converter",
        "The model's pandas categories are not the same columns as its categorical features, and "
        "LightGBM does not record their places.",
        "Fit it with every categorical feature as an unordered pandas category, and with no other "
        "pandas category.",
    )


def _fits(infos: list[str], index: int, known: list[Any]) -> bool:
    """Whether the feature held codes of these categories, and no other fits them better."""
    last_code = len(known) - 1
    highest = max(map(int, re.findall(r"-?\d+", infos[index])), default=0)
    if highest >= last_code:
        return highest == last_code
    # Rare categories have no code there. A text in the wrong column is an error in any case.
    return isinstance(known[0], str) or f"[0:{last_code}]" not in infos
