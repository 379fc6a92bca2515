"""Drop models of tables, and time each version against its own library.

The speeds are on generated rows of 30 features. With --csv and --target, pipelines are also fitted
on a real table, and their versions answer its held-out rows in a bare environment.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import onnxd
from harness import processor, scratch_site

_ROUNDS, _BLOCK_SECONDS = 15, 0.1
_ANSWER = """
import json, runpy, sys
model = runpy.run_path(sys.argv[1] + "/run.py")["load"]()
print(json.dumps(model.predict(json.load(sys.stdin), **json.loads(sys.argv[2]))))
"""


def seconds_per_call(call):
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _BLOCK_SECONDS:
        call()
        count += 1
    return elapsed / count


def medians(*calls):
    """The calls alternate, so that all meet the same noise."""
    return np.median([[*map(seconds_per_call, calls)] for _ in range(_ROUNDS)], 0)


def publish(site):
    site.run_once()
    for row in site.rows("SELECT model, message FROM failures"):
        sys.exit(f"{row['model']}: {row['message']}")


def measure_speed(site):
    rows, labels = make_classification(6000, 30, n_informative=15, random_state=0)
    training = rows[1000:], labels[1000:]
    forest = RandomForestClassifier(100, random_state=0).fit(*training)
    boosted = xgboost.XGBClassifier().fit(*training)
    light = lightgbm.LGBMClassifier(verbose=-1).fit(*training).booster_
    joblib.dump(forest, site.inbox / "forest.joblib")
    boosted.save_model(site.inbox / "xgboost.json")
    light.save_model(site.inbox / "lightgbm.txt")
    publish(site)
    calls = {"forest": forest.predict_proba, "xgboost": boosted.predict_proba}
    for name, call in (calls | {"lightgbm": light.predict}).items():
        model = onnxd.load(site.outbox / name / "latest")
        for batch in (rows[:1], rows[:1000]):
            library, predict, run = medians(
                partial(call, batch),
                partial(model.predict, batch),
                partial(model.run, {model.inputs[0]: batch}),
            )
            print(
                f"{name:9}{len(batch):5} rows: the library takes {library * 1e3:.3f} ms; "
                f"predict {library / predict:.1f}×, run {library / run:.1f}×",
                flush=True,
            )


def with_preparation(estimator, frame):
    numbers = frame.select_dtypes("number").columns
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), [*numbers]),
        (encoder, [*frame.columns.difference(numbers)]),
    )
    return make_pipeline(columns, estimator)


def drop_real_models(site, table, arguments):
    """By model, the library's answers for the last third of the rows; and those rows."""
    targets = [arguments.target, arguments.classes, arguments.number]
    table = table.dropna(subset=targets).sample(frac=1, random_state=0)
    features, end = table.drop(columns=targets), len(table) * 2 // 3
    train, test = features[:end], features[end:]
    binary, classes, number = (table[name][:end] for name in targets)
    coded = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
    forest = with_preparation(RandomForestClassifier(random_state=0), train).fit(train, binary)
    regressor = with_preparation(HistGradientBoostingRegressor(), train).fit(train, number)
    light = lightgbm.LGBMClassifier(verbose=-1).fit(coded[:end], binary)
    boosted = xgboost.XGBClassifier(enable_categorical=True).fit(coded[:end], binary.factorize()[0])
    several = lightgbm.LGBMClassifier(verbose=-1).fit(coded[:end], classes)
    joblib.dump(forest, site.inbox / "forest.joblib")
    joblib.dump(regressor, site.inbox / "regressor.joblib")
    joblib.dump(several, site.inbox / "classes.pkl")
    light.booster_.save_model(site.inbox / "lightgbm.txt")
    boosted.save_model(site.inbox / "xgboost.ubj")
    expected = {"forest": forest.predict_proba(test), "regressor": regressor.predict(test)}
    for name, model in {"lightgbm": light, "xgboost": boosted, "classes": several}.items():
        expected[name] = model.predict_proba(coded[end:])
    return expected, test


def measure_agreement(site, arguments):
    expected, test = drop_real_models(site, pd.read_csv(arguments.csv), arguments)
    publish(site)
    python = site.root / "bare/bin/python"
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    rows = json.dumps(test.to_dict("records"))
    for name, library in expected.items():
        version = site.outbox / name / "latest"
        install = [python, "-m", "pip", "install", "-qr", version / "requirements.txt"]
        subprocess.run(install, check=True, capture_output=True)
        options = json.dumps({"top_k": None} if library.ndim == 2 else {})
        command = [python, "-c", _ANSWER, version, options]
        answers = json.loads(subprocess.check_output(command, input=rows, text=True))
        if library.ndim == 2:
            labels = site.manifest(name)["task"]["serving"]["labels"]
            scores = ({entry["label"]: entry["score"] for entry in row} for row in answers)
            answers = [[*map(row.get, labels)] for row in scores]
        print(f"{name:10}differs by at most {abs(library - answers).max():.1e} on {len(test)} rows")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, help="a table with text columns and gaps")
    parser.add_argument("--target", help="its column of two classes")
    parser.add_argument("--classes", help="its column of several classes")
    parser.add_argument("--number", help="its column for a regressor")
    arguments = parser.parse_args()
    print(processor())
    with scratch_site() as site:
        measure_speed(site)
    if arguments.csv:
        with scratch_site() as site:
            measure_agreement(site, arguments)


main()
