"""Models of tables through the inbox: as their libraries save them, and as skl2onnx writes them."""

import pickle

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import skl2onnx
import xgboost
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC

from sites import assert_settings_round_trip, run_python
from tables import NUMBERS, customers, prepared, with_categories

FRAME, SCORE = customers()
HELD_OUT, _ = customers(100, seed=1)
STAYS = np.where(SCORE > 4.5, "stays", "leaves")


@pytest.fixture(scope="module")
def models(shared_site):
    inbox, shuffled = shared_site.inbox, HELD_OUT[HELD_OUT.columns[::-1]]
    forest = prepared(RandomForestClassifier(10, random_state=0)).fit(FRAME, STAYS)
    joblib.dump(forest, inbox / "forest.joblib")
    churn = np.where(customers(100, seed=1)[1] > 4.5, "stays", "leaves")
    shuffled.assign(churn=churn).to_excel(inbox / "forest.xlsx", index=False, startrow=2)

    light = lightgbm.LGBMRegressor(n_estimators=9, verbose=-1).fit(with_categories(FRAME), SCORE)
    (inbox / "light").mkdir()
    shared_site.put("light/model.txt", light.booster_.model_to_string().replace("\n", "\r\n"))
    shared_site.put("light/notes.txt", "tree\nor shrub?")
    shuffled.to_parquet(inbox / "light/samples.parquet")

    boosted = xgboost.XGBClassifier(n_estimators=9).fit(FRAME[NUMBERS].to_numpy(), SCORE > 4.5)
    boosted.save_model(inbox / "boosted.json")
    HELD_OUT[NUMBERS].to_csv(inbox / "boosted.csv", sep=";", decimal=",", index=False)
    shared_site.put("settings.json", '{"learner": {"rate": 1}}')

    encoder = make_column_transformer((OneHotEncoder(), ["plan"]), remainder="passthrough")
    columns = ["plan", "monthly spend", "calls"]
    linear = make_pipeline(encoder, LogisticRegression()).fit(FRAME[columns], STAYS)
    kinds = StringTensorType, FloatTensorType, Int64TensorType
    inputs = [(name, kind([None, 1])) for name, kind in zip(columns, kinds, strict=True)]
    shared_site.put("linear.onnx", skl2onnx.convert_sklearn(linear, initial_types=inputs))
    FRAME.assign(label=STAYS).to_csv(inbox / "linear.csv")

    scaled = prepared(xgboost.XGBRegressor(n_estimators=9)).fit(FRAME, SCORE)
    joblib.dump(scaled, inbox / "scaled.joblib")
    shared_site.run_once()
    return {
        "forest": forest,
        "light": light,
        "boosted": boosted,
        "linear": linear,
        "scaled": scaled,
    }


def second_class(answers, label):
    return [next(entry["score"] for entry in row if entry["label"] == label) for row in answers]


def test_each_drop_is_told_by_its_content(models, shared_site):
    assert sorted(shared_site.jobs()) == [(name, "succeeded") for name in sorted(models)]
    assert_settings_round_trip(shared_site)


def test_a_pipeline_is_scored_on_its_workbook_and_timed_against_its_library(models, shared_site):
    answers = shared_site.load("forest").predict(HELD_OUT)
    expected = models["forest"].predict_proba(HELD_OUT)[:, 1]
    np.testing.assert_allclose(second_class(answers, "stays"), expected, 0, 1e-6)
    manifest = shared_site.manifest("forest")
    assert "Pipeline.predict_proba" in manifest["task"]["compared_with"]
    assert 0.6 < shared_site.results("forest")["baseline"]["accuracy"] <= 1
    assert (
        "For 1,000 rows the library" in (shared_site.version("forest") / "report.html").read_text()
    )
    assert "For one row the library" in shared_site.command("show", "forest").stdout


def test_predict_needs_no_library_of_tables(models, shared_site):
    row = HELD_OUT.dropna().iloc[:1]
    (printed,) = run_python(f"""
        import runpy, sys
        sys.modules.update(dict.fromkeys(["pandas", "lightgbm", "sklearn", "scipy", "onnxd"]))
        model = runpy.run_path("{shared_site.version("light")}/run.py")["load"]()
        print(model.predict({row.to_dict("records")[0]}))
    """)
    assert float(printed) == pytest.approx(
        models["light"].predict(with_categories(row))[0], abs=1e-5
    )


def test_a_model_that_was_fitted_on_an_array_takes_its_samples_names(models, shared_site):
    answers = shared_site.load("boosted").predict(HELD_OUT[NUMBERS[::-1]])
    expected = models["boosted"].predict_proba(HELD_OUT[NUMBERS].to_numpy())[:, 1]
    np.testing.assert_allclose(second_class(answers, 1), expected, 0, 1e-6)


def test_skl2onnxs_label_and_maps_stay_in_run_and_feed_predict(models, shared_site):
    model, library = shared_site.load("linear"), models["linear"]
    rows = HELD_OUT[library.feature_names_in_]
    expected = library.predict_proba(rows)[:, 1]
    np.testing.assert_allclose(second_class(model.predict(HELD_OUT), "stays"), expected, 0, 1e-5)
    assert model.outputs[:2] == ["output_label", "output_probability"]
    accuracy = library.score(FRAME[rows.columns], STAYS)
    assert shared_site.results("linear")["baseline"]["accuracy"] == pytest.approx(
        accuracy, abs=0.05
    )
    with pytest.raises(ValueError, match="'calls' has a gap"):
        model.predict([{"plan": "pro", "monthly spend": 1, "calls": None}])


def test_the_winner_scales_float32_columns_as_the_library_does(models, shared_site):
    frame = FRAME.astype(dict.fromkeys(NUMBERS, "float32"))
    expected = models["scaled"].predict(frame)
    assert np.abs(expected - models["scaled"].predict(FRAME)).max() > 1e-3
    np.testing.assert_allclose(shared_site.load("scaled").predict(frame), expected, 0, 1e-4)
    assert shared_site.load("scaled").inputs == ["numbers", "strings"]


def test_a_threshold_decides_the_accuracy_by_which_a_version_is_held(models, shared_site, tmp_path):
    site = shared_site.copy(tmp_path / "copy")
    model = FixedThresholdClassifier(models["forest"], threshold=0).fit(FRAME, STAYS)
    joblib.dump(model, site.inbox / "forest.joblib")
    site.run_once()
    (*_, last) = site.rows("SELECT * FROM jobs WHERE model = 'forest' ORDER BY id")
    assert (last["version"], last["is_latest"]) == (2, 0) and "accuracy" in last["regression"]
    # The first model has no label of its own, and both have the same probabilities.
    samples = site.inbox / "forest.xlsx"
    site.command("compare", "forest/1", "forest/2", "--data", samples, "--output-csv", "scores.csv")
    agreement = (model.predict(HELD_OUT) == models["forest"].predict(HELD_OUT)).mean()
    assert pd.read_csv(site.root / "scores.csv").agreement.iloc[-1] == pytest.approx(agreement)


def test_an_onnx_file_whose_scores_contradict_its_label_has_no_predict(site):
    rows = FRAME[NUMBERS].fillna(40).to_numpy(np.float32)
    site.put("svm.onnx", skl2onnx.to_onnx(SVC().fit(rows, STAYS), rows[:1]))
    site.run_once()
    assert not hasattr(site.load("svm"), "predict")


def test_a_worse_model_with_its_columns_in_another_order_is_held(models, shared_site, tmp_path):
    site = shared_site.copy(tmp_path / "copy")
    backwards = FRAME[FRAME.columns[::-1]]
    noise = np.random.default_rng(0).permutation(STAYS)
    joblib.dump(
        prepared(RandomForestClassifier(10)).fit(backwards, noise), site.inbox / "forest.joblib"
    )
    site.run_once()
    (*_, last) = site.rows("SELECT * FROM jobs WHERE model = 'forest' ORDER BY id")
    assert (last["version"], last["is_latest"]) == (2, 0) and "accuracy" in last["regression"]


def test_a_pickle_is_code(site):
    site.configure(code="refuse")
    site.put("model.pkl", pickle.dumps(LogisticRegression().fit(FRAME[["calls"]], STAYS)))
    site.run_once()
    assert "can run code" in site.failure("model")


def test_a_booster_is_submitted_by_its_path_and_named_after_its_folder(models, site):
    (site.root / "prices").mkdir()
    models["light"].booster_.save_model(site.root / "prices/model.txt")
    assert site.command("submit", "prices/model.txt", "--wait").returncode == 0
    assert site.jobs() == [("prices", "succeeded")]
