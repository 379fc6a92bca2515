"""Open the files of scikit-learn, LightGBM and XGBoost."""

import json
import warnings
from pathlib import Path
from typing import Any

from onnxd.messages import Export, StageError
from onnxd.worker.errors import explained, require_trust
from onnxd.worker.export.source import Source
from onnxd.worker.export.sources import shown

_AGAIN = "Save or copy it again, and compare its size with the original's."
_SAVE_MODEL = "Save the fitted estimator by itself, or a Pipeline that ends in it."


def _as_source(request: Export, format: str, path: Path, model: Any) -> Source:
    with explained("no-converter", f"{shown(path)} cannot be converted", _SAVE_MODEL):
        from onnxd.worker.export.tables.source import TableSource

        return TableSource(format, shown(path), model, bool(request.drop.samples))


def open_lightgbm(request: Export, path: Path) -> Source:
    with explained("corrupt", f"{shown(path)} is truncated or damaged", _AGAIN):
        import lightgbm

        text = path.read_text(encoding="utf-8-sig")
        if "\nend of trees" not in text:  # LightGBM would crash.
            raise ValueError("its trees have no end")
        model = lightgbm.Booster(model_str=text)
    return _as_source(request, "lightgbm", path, model)


def open_xgboost(request: Export, path: Path) -> Source:
    with explained("corrupt", f"{shown(path)} is truncated or damaged", _AGAIN):
        import xgboost

        # As bytes, so that the content decides the format, and not the name.
        content = bytearray(path.read_bytes())
        model: Any = xgboost.Booster(model_file=content)
        # A file that an estimator has saved is answered by one.
        if saved_by := model.attr("scikit_learn"):
            kinds = {"classifier": xgboost.XGBClassifier, "ranker": xgboost.XGBRanker}
            model = kinds.get(json.loads(saved_by).get("_estimator_type"), xgboost.XGBRegressor)()
            model.load_model(content)
    return _as_source(request, "xgboost", path, model)


def open_pickle(request: Export, path: Path) -> Source:
    name = shown(path)
    require_trust(request.code, f"The pickle {name}")
    hint = "Copy it again if it is damaged. Classes and functions of your own cannot be converted."
    with explained("corrupt", f"The pickle {name} does not load", hint):
        import joblib
        from sklearn.exceptions import InconsistentVersionWarning

        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                model = joblib.load(path)
            finally:  # Another version is also the likeliest reason for a failure.
                messages: list[Any] = [entry.message for entry in caught]
                others = [m for m in messages if isinstance(m, InconsistentVersionWarning)]
                notes = [_other_version(name, warning) for warning in others[:1]]
    _require_predictor(name, model)
    source = _as_source(request, "pickle", path, model)
    source.notes += notes
    return source


def _other_version(name: str, warning: Any) -> str:
    """A note if only the patch number differs. Across releases, a pickle may change its answers."""
    saved, installed = warning.original_sklearn_version, warning.current_sklearn_version
    message = f"{name} was saved by scikit-learn {saved}, and onnxd has {installed}."
    if saved.split(".")[:2] == installed.split(".")[:2]:
        return message
    raise StageError(
        "other-version",
        f"{message} Another version of scikit-learn may give other answers from the same pickle.",
        f"Fit it again with scikit-learn {installed}, or install {saved} into onnxd's environment.",
    )


def _require_predictor(name: str, model: Any) -> None:
    from sklearn.base import is_classifier, is_regressor
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    kind = type(model).__name__
    if kind in ("Booster", "XGBRanker", "LGBMRanker"):
        return
    if not hasattr(model, "__sklearn_tags__") or not (is_classifier(model) or is_regressor(model)):
        message = f"{name} holds a {kind}, which is no classifier or regressor."
        raise StageError("unknown-format", message, f"{_SAVE_MODEL} For PyTorch, use torch.save.")
    try:
        check_is_fitted(model)
    except NotFittedError as error:
        raise StageError(
            "not-fitted", f"The {kind} in {name} is not fitted.", _SAVE_MODEL
        ) from error
