"""Models of tables are converted, and `predict` is held to their own libraries on unseen rows."""

from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import sklearn
import xgboost
from sklearn import ensemble, linear_model, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from onnxd import messages as m
from onnxd.runtime.settings import ScoreSettings
from onnxd.worker import sessions
from onnxd.worker.export.libraries import rows
from onnxd.worker.export.portable import export
from onnxd.worker.export.tables import forest
from onnxd.worker.samples.batches import read_batches
from tables import NUMBERS, TEXTS, customers, prepared, with_categories

pytestmark = [pytest.mark.usefixtures("job_folder"), pytest.mark.filterwarnings("ignore")]

FRAME, SCORE = customers()
HELD_OUT, _ = customers(300, seed=1)
TARGETS = {
    "binary": np.where(SCORE > 4.5, "stays", "leaves"),
    "bool": SCORE > 4.5,
    "classes": np.digitize(SCORE, [3.5, 5, 6]),
    "odd classes": np.digitize(SCORE, [3.5, 5]) * 4 + 3,
    "price": np.abs(SCORE) * 100_000,
    "score": np.abs(SCORE),
    "two scores": np.c_[SCORE, SCORE**2],
}
FORMS = {
    "frame": lambda frame: frame,
    "categories": with_categories,
    "ascii": lambda frame: with_categories(frame.replace({"Köln": "Bonn", "東京": "Tokyo"})),
    "ascii texts": lambda frame: FORMS["ascii"](frame)[TEXTS],
    "coded": lambda frame: pd.DataFrame(
        {"calls": frame.calls.clip(0, 3) + 1000, "is_pro": frame.plan == "pro"}, dtype="category"
    ),
    "one code": lambda frame: FORMS["coded"](frame)[["calls"]],
    "flags with gaps": lambda frame: pd.DataFrame(
        {"is_pro": (frame.plan == "pro").astype(object).where(frame.age.notna())}
    ),
    "numbers": lambda frame: frame[NUMBERS],
    "array": lambda frame: frame[NUMBERS].to_numpy(),
    "full": lambda frame: frame[NUMBERS].fillna(40),
}


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    monkeypatch.setattr(rows, "_SECONDS_FOR_EACH_TIMING", 0)


def converted(model, name="model.joblib", samples=None):
    path = Path(m.SNAPSHOT, name)
    if isinstance(model, bytes):
        path.write_bytes(model)
    elif name.endswith(".joblib"):
        joblib.dump(model, path, compress=3)
    else:
        getattr(model, "booster_", model).save_model(path)
    unset = dict.fromkeys(["trained", "architecture", "weights", "opset", "custom_ops"])
    request = m.Export(
        m.Drop("model", name, "file", samples=samples),
        "trust",
        **unset,
        shapes={},
        preprocess=m.Preprocess(),
        accuracy=m.Gate(),
        tolerance=1e-4,
        half_tolerance=1e-2,
        seconds=0,
    )
    task = export(request).task
    assert task.compared_with
    settings = ScoreSettings.from_dict(task.serving)
    return sessions.open_method(task.name, Path(m.PORTABLE, m.MAIN), m.Session(), settings)


def assert_same(served, model, given, library_rows=None):
    library_rows = given if library_rows is None else library_rows
    if not hasattr(model, "classes_"):
        return np.testing.assert_allclose(
            served.predict(given), model.predict(library_rows), 0, 1e-4
        )
    answers = served.predict(given, top_k=None)
    assert [answer[0]["label"] for answer in answers] == model.predict(library_rows).tolist()
    if hasattr(model, "predict_proba"):
        by_label = [{entry["label"]: entry["score"] for entry in answer} for answer in answers]
        scores = [[row[label] for label in model.classes_.tolist()] for row in by_label]
        np.testing.assert_allclose(scores, model.predict_proba(library_rows), 0, 1e-5)
    return None


def light(kind=lightgbm.LGBMClassifier, **options):
    return kind(n_estimators=15, min_child_samples=5, min_data_per_group=5, verbose=-1, **options)


def boosted(kind=xgboost.XGBClassifier, **options):
    return kind(n_estimators=15, enable_categorical=True, **options)


def by_kind(numbers, texts, estimator):
    return make_pipeline(make_column_transformer((numbers, NUMBERS), (texts, TEXTS)), estimator)


ordinal = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
rare = preprocessing.OneHotEncoder(
    handle_unknown="infrequent_if_exist", max_categories=4, drop="first"
)
logarithm = preprocessing.FunctionTransformer(np.log1p)
filled = SimpleImputer(add_indicator=True)
voters = [("a", linear_model.LogisticRegression()), ("b", ensemble.RandomForestClassifier(5))]
MODELS = {
    "forest": (prepared(ensemble.RandomForestClassifier(15)), "frame", "binary"),
    "forest of odd classes": (prepared(ensemble.ExtraTreesClassifier(5)), "frame", "odd classes"),
    "forest of prices": (ensemble.RandomForestRegressor(20), "numbers", "price"),
    "forest of two targets": (ensemble.RandomForestRegressor(5), "array", "two scores"),
    "tree": (by_kind("passthrough", ordinal, DecisionTreeClassifier()), "frame", "bool"),
    "boosting": (prepared(ensemble.GradientBoostingClassifier(n_estimators=9)), "frame", "classes"),
    "exponential loss": (ensemble.GradientBoostingClassifier(loss="exponential"), "full", "bool"),
    "histograms": (ensemble.HistGradientBoostingClassifier(max_iter=9), "categories", "binary"),
    "poisson": (ensemble.HistGradientBoostingRegressor("poisson", max_iter=9), "array", "score"),
    "logistic": (by_kind(filled, rare, linear_model.LogisticRegression()), "frame", "classes"),
    "ridge": (
        prepared(linear_model.Ridge(), logarithm, preprocessing.TargetEncoder()),
        "frame",
        "price",
    ),
    "svm": (prepared(LinearSVC(), preprocessing.RobustScaler()), "frame", "binary"),
    "network": (
        make_pipeline(PCA(2), MLPRegressor(hidden_layer_sizes=8, max_iter=9)),
        "full",
        "score",
    ),
    "adaboost": (
        make_pipeline(SelectKBest(k=2), ensemble.AdaBoostClassifier(n_estimators=5)),
        "full",
        "binary",
    ),
    "polynomial": (
        make_pipeline(preprocessing.PolynomialFeatures(3), DecisionTreeClassifier(max_depth=6)),
        "full",
        "classes",
    ),
    "binarizer": (
        make_pipeline(preprocessing.Binarizer(threshold=2), linear_model.Ridge()),
        "full",
        "score",
    ),
    "encoded flags": (
        make_pipeline(preprocessing.OneHotEncoder(), linear_model.Ridge()),
        "flags with gaps",
        "score",
    ),
    "soft vote": (ensemble.VotingClassifier(voters, voting="soft"), "full", "binary"),
    "vote of pipelines": (
        ensemble.VotingClassifier(
            [("a", prepared(ensemble.RandomForestClassifier(5))), ("b", prepared(light()))],
            voting="soft",
            weights=[1, 2],
        ),
        "frame",
        "odd classes",
    ),
    "vote with ties": (
        ensemble.VotingClassifier(
            [("a", ensemble.RandomForestClassifier(10)), ("b", ensemble.ExtraTreesClassifier(5))],
            voting="soft",
        ),
        "full",
        "classes",
    ),
    "vote on categories": (
        ensemble.VotingClassifier([("a", boosted()), ("b", light())], voting="soft"),
        "ascii texts",
        "binary",
    ),
    "search": (GridSearchCV(linear_model.Ridge(), {"alpha": [1, 9]}), "full", "score"),
    "lightgbm": (light(), "categories", "binary"),
    "lightgbm of classes": (light(), "categories", "odd classes"),
    "lightgbm of prices": (light(lightgbm.LGBMRegressor), "categories", "price"),
    "lightgbm of codes": (light(), "coded", "binary"),
    "lightgbm with zeros": (light(zero_as_missing=True), "array", "bool"),
    "lightgbm in a pipeline": (
        prepared(light(), preprocessing.MinMaxScaler(clip=True)),
        "frame",
        "binary",
    ),
    "xgboost": (boosted(), "ascii", "classes"),
    "xgboost of codes": (boosted(), "one code", "bool"),
    "xgboost with a marker": (boosted(xgboost.XGBRegressor, missing=2), "numbers", "score"),
    "xgboost with dropout": (boosted(booster="dart", rate_drop=0.2), "array", "bool"),
    "xgboost on sparse rows": (prepared(boosted(), sparse_threshold=1), "frame", "bool"),
}


@pytest.mark.parametrize("name", MODELS)
def test_predict_gives_the_librarys_answers(name):
    model, form, target = MODELS[name]
    model = sklearn.clone(model).fit(FORMS[form](FRAME), TARGETS[target])
    served = converted(model)
    for frame in (HELD_OUT, FRAME):  # XGBoost's thresholds are the fitted rows' own values.
        assert_same(served, model, FORMS[form](frame))


@pytest.mark.parametrize("name", ["model.txt", "model.json", "model.ubj"])
def test_a_boosters_own_file_keeps_its_categories(name):
    model = light() if name.endswith(".txt") else boosted()
    model.fit(FORMS["ascii"](FRAME), TARGETS["classes"])
    held_out = FORMS["ascii"](HELD_OUT)
    assert_same(converted(model, name), model, held_out.to_dict("records"), held_out)


def test_xgboosts_estimator_stops_at_its_best_round_and_its_bare_booster_does_not():
    rows, held_out = FORMS["numbers"](FRAME), FORMS["numbers"](HELD_OUT)
    model = xgboost.XGBRegressor(early_stopping_rounds=5, learning_rate=1)
    model.fit(rows[:300], SCORE[:300], eval_set=[(rows[300:], SCORE[300:])], verbose=False)
    assert_same(converted(model, "model.json"), model, held_out)
    booster = model.get_booster()
    assert_same(converted(booster, "model.json"), booster, held_out, xgboost.DMatrix(held_out))


def test_in_samples_a_known_category_is_no_gap_and_the_same_text_elsewhere_is_one():
    frame = FRAME.replace({"plan": {"pro": "NA"}})
    frame.to_csv(Path(m.SNAPSHOT, "model.csv"), index=False, na_rep="NA")
    converted(prepared(linear_model.Ridge()).fit(frame, SCORE), samples="model.csv")
    plans, cities = np.concatenate([batch.feeds["strings"] for batch in read_batches("judge")]).T
    assert {*plans} == {"basic", "plus", "NA"}
    assert "<NA>" in cities and "NA" not in cities


def test_rows_come_in_any_form_and_order():
    model = prepared(linear_model.Ridge()).fit(FRAME.assign(id=1), SCORE)
    served, frame = converted(model), HELD_OUT[:30][HELD_OUT.columns[::-1]]
    expected = model.predict(frame.assign(id=1))
    with_none = frame.astype(object).where(frame.notna(), None)
    for given in (
        frame.assign(unused="x"),
        frame.convert_dtypes(),
        frame.rename(columns={"monthly spend": "Monthly_Spend"}),
        frame.to_dict("records"),
        with_none.to_dict("records"),
        with_none.to_dict("list"),
        frame.to_dict(),
        frame.to_records(),
        HELD_OUT[:30].assign(id=1).to_numpy(),
    ):
        np.testing.assert_allclose(served.predict(given), expected, 0, 1e-9)
    assert served.predict(frame.iloc[0].to_dict()) == pytest.approx(expected[0])
    assert served.predict([]) == served.predict(frame[:0]) == []


def test_a_row_that_the_library_refuses_is_an_error_that_names_its_column():
    model = by_kind("passthrough", preprocessing.OneHotEncoder(), linear_model.Ridge())
    served = converted(model.fit(FRAME.dropna(), SCORE[FRAME.notna().all(axis=1)]))
    row = FRAME.dropna().iloc[0].to_dict()
    for change, words in (
        ({"age": None}, "'age' has a gap"),
        ({"city": pd.NA}, "'city' has a gap"),
        ({"city": "Rome"}, "'city' holds 'Rome', which the model was not fitted on"),
        ({"calls": "many"}, "'calls' holds 'many', which is no number"),
    ):
        with pytest.raises(ValueError, match=words):
            served.predict([row, row | change])
    del row["plan"]
    with pytest.raises(ValueError, match="missing, or are there twice: 'plan'"):
        served.predict([row])


@pytest.mark.parametrize("name", ["forest", "lightgbm", "xgboost"])
def test_a_threshold_that_is_off_by_one_rounding_fails_the_job(name, monkeypatch):
    def in_float32(thresholds, *_):
        return thresholds.astype(np.float32).astype(np.float64)

    model, form, target = MODELS[name]
    model = sklearn.clone(model).fit(FORMS[form](FRAME), TARGETS[target])
    monkeypatch.setattr(forest, "largest_to_go_left", in_float32)
    with pytest.raises(m.StageError, match='output "probabilities" is off by'):
        converted(model)


@pytest.mark.parametrize("seed", range(3))
def test_a_mended_threshold_sends_each_double_where_float32_does(seed):
    rng = np.random.default_rng(seed)
    thresholds = rng.normal(size=2000) * 10.0 ** rng.integers(-30, 30, 2000)
    thresholds[:1000] = thresholds[:1000].astype(np.float32)
    is_strict = rng.random(2000) < 0.5
    limits = forest.largest_to_go_left(thresholds, is_strict, True)
    for values, goes_left in ((limits, True), (np.nextafter(limits, np.inf), False)):
        rounded = values.astype(np.float32).astype(np.float64)
        assert (np.where(is_strict, rounded < thresholds, rounded <= thresholds) == goes_left).all()


def test_what_cannot_be_converted_is_named(monkeypatch):
    rows = FORMS["full"](FRAME)
    spline = make_pipeline(preprocessing.SplineTransformer(), linear_model.Ridge())
    sine = make_pipeline(preprocessing.FunctionTransformer(np.sin), linear_model.Ridge())
    scaled_trees = make_pipeline(preprocessing.StandardScaler(), ensemble.RandomForestRegressor(2))
    stacked = ensemble.StackingRegressor([("a", scaled_trees)])
    final_trees = ensemble.StackingRegressor([("a", linear_model.Ridge())], scaled_trees[-1])
    with_none = FRAME.astype({"city": object})
    with_none.loc[FRAME.city.isna(), "city"] = None
    mixed_gaps = with_none[["city"]].copy()
    mixed_gaps.loc[:9, "city"] = np.nan
    two_gaps = make_pipeline(preprocessing.OneHotEncoder(), linear_model.Ridge())
    constant = make_pipeline(SimpleImputer(strategy="constant"), preprocessing.OneHotEncoder())
    for model, words in (
        (by_kind(filled, constant, linear_model.Ridge()).fit(with_none, SCORE), "'city' held None"),
        (two_gaps.fit(mixed_gaps, SCORE), "takes None and NaN for two categories"),
        (stacked.fit(rows, SCORE), "StackingRegressor, whose trees read what its other parts"),
        (final_trees.fit(rows, SCORE), "StackingRegressor, whose trees read what its other parts"),
        (spline.fit(rows, SCORE), "no converter for the step SplineTransformer"),
        (sine.fit(rows, SCORE), "FunctionTransformer with the function sin"),
        (light(linear_tree=True).fit(rows, TARGETS["bool"]), "linear_tree"),
        (preprocessing.StandardScaler().fit(rows), "holds a StandardScaler, which is no"),
        (boosted().fit(with_categories(FRAME), TARGETS["bool"]), "'city' have letters outside"),
        ({"model": 1}, "holds a dict"),
        (linear_model.Ridge(), "is not fitted"),
    ):
        with pytest.raises(m.StageError, match=words):
            converted(model)
    text = light().fit(rows, TARGETS["bool"]).booster_.model_to_string()
    with pytest.raises(m.StageError, match="truncated or damaged"):
        converted(text[:2000].encode(), "model.txt")
    with monkeypatch.context() as older:
        older.setattr(sklearn.base, "__version__", "1.2.2")
        joblib.dump(linear_model.Ridge().fit(rows, SCORE), "old.joblib")
    with pytest.raises(m.StageError, match=r"saved by scikit-learn 1\.2\.2"):
        converted(Path("old.joblib").read_bytes())


@pytest.mark.parametrize("stores", [3, 9])
def test_lightgbms_categories_are_not_given_to_another_column(stores):
    stars = pd.Categorical(FRAME.calls.clip(0, 4) + 1, ordered=True)
    frame = pd.DataFrame({"stars": stars, "store": np.arange(len(FRAME)) % stores})
    model = light().fit(frame, TARGETS["bool"], categorical_feature=["store"])
    with pytest.raises(m.StageError, match="not the same columns"):
        converted(model)


@pytest.mark.parametrize(
    "estimator",
    [
        TunedThresholdClassifierCV(linear_model.LogisticRegression()),
        SVC(probability=True, class_weight="balanced", random_state=0),
        # Seven votes of ten are exactly at the threshold.
        FixedThresholdClassifier(ensemble.RandomForestClassifier(10), threshold=0.7),
        FixedThresholdClassifier(make_pipeline(filled, light()), threshold=0.99, pos_label="low"),
    ],
)
def test_a_class_that_is_not_the_likeliest_comes_first(estimator):
    frame, held_out = FORMS["full"](FRAME), FORMS["full"](HELD_OUT)
    model = make_pipeline(preprocessing.StandardScaler(), estimator)
    model.fit(frame, np.where(SCORE > 6.5, "high", "low"))
    likeliest = model.classes_[model.predict_proba(held_out).argmax(1)]
    assert (model.predict(held_out) != likeliest).any()
    assert_same(converted(model), model, held_out)


def test_a_class_that_the_graph_picks_otherwise_fails_the_job():
    machines = OneVsRestClassifier(SVC(probability=True, random_state=0))
    model = make_pipeline(preprocessing.StandardScaler(), machines)
    with pytest.raises(m.StageError, match=r'output "label" differs in \d+ of \d+ values'):
        converted(model.fit(FORMS["full"](FRAME), TARGETS["classes"]))


def test_a_conversion_that_no_made_up_row_can_verify_needs_samples():
    frame = FORMS["full"](FRAME) + 100
    model = linear_model.RidgeClassifier().fit(frame, TARGETS["bool"])
    with pytest.raises(m.StageError, match="one answer to every row"):
        converted(model)
    frame.to_csv(Path(m.SNAPSHOT, "model.csv"), index=False)
    assert_same(converted(model, samples="model.csv"), model, frame)


def test_rows_that_an_estimator_has_kept_verify_it_in_place_of_samples():
    frame = FORMS["full"](FRAME) + 100
    model = GaussianNB().fit(frame, TARGETS["bool"])
    assert_same(converted(model), model, FORMS["full"](HELD_OUT) + 100)
    # float32 cannot tell such times apart, and small made-up values would not show that.
    times = pd.DataFrame({"time": 1.7e9 + np.random.default_rng(0).uniform(0, 999, len(SCORE))})
    with pytest.raises(m.StageError, match="is off by"):
        converted(SVR().fit(times, SCORE))


def test_neighbours_in_an_ensemble_are_verified_on_the_rows_that_they_have_kept():
    whole = FORMS["full"](FRAME)[["age", "calls"]] + 100
    model = ensemble.StackingRegressor([("a", KNeighborsRegressor()), ("b", linear_model.Ridge())])
    with pytest.raises(m.StageError, match="is off by"):  # skl2onnx breaks their ties otherwise.
        converted(model.fit(whole, SCORE))
    # No two of these are equal, but many are equally far from a third.
    grid = np.random.default_rng(0).permutation([*np.ndindex(9, 9, 9)])[: len(SCORE)] - 4.0
    members = [("c", KNeighborsClassifier()), voters[0], ("b", GaussianNB())]
    classes = np.digitize(grid.sum(1) + (SCORE - SCORE.mean()), [-1, 1])
    with pytest.raises(m.StageError, match="is off by"):
        converted(ensemble.VotingClassifier(members).fit(grid, classes))


def test_a_split_that_only_tests_for_a_gap_does_not_hang_the_conversion():
    frame = FRAME[["age"]]
    trees = [("a", ensemble.RandomForestRegressor(2, max_depth=1))]
    model = ensemble.VotingRegressor(trees).fit(frame, frame.age.isna() * 1.0 + 1)
    assert np.isinf(model.estimators_[0].estimators_[0].tree_.threshold[0])
    frame.to_csv(Path(m.SNAPSHOT, "model.csv"), index=False)
    assert_same(converted(model, samples="model.csv"), model, frame)


FLOAT32 = dict.fromkeys(NUMBERS, "float32")
# The library's dtype is that of the widest column in each step, and is float64 for whole numbers.
DTYPES = [FLOAT32, FLOAT32 | {"calls": "int8"}, {"age": "float32", "calls": "int16"}, {}]
SCALED = {
    "standard": [preprocessing.StandardScaler()],
    "clipped": [SimpleImputer(), preprocessing.MinMaxScaler((-0.3, 0.7), clip=True)],
    "robust": [filled, preprocessing.RobustScaler()],
    "polynomial": [filled, preprocessing.PolynomialFeatures(3), preprocessing.StandardScaler()],
    "selected": [filled, SelectKBest(k=2), preprocessing.StandardScaler()],
    "in branches": [
        make_column_transformer(
            (preprocessing.StandardScaler(), ["age", "calls"]),
            (preprocessing.MinMaxScaler(), ["monthly spend"]),
        )
    ],
    "after branches": [
        make_column_transformer(
            (SimpleImputer(), ["age"]), (SimpleImputer(strategy="most_frequent"), ["calls"])
        ),
        preprocessing.StandardScaler(),
    ],
}


@pytest.mark.parametrize("name", SCALED)
def test_steps_before_trees_round_as_the_callers_dtypes_make_the_library_round(name):
    model = sklearn.clone(make_pipeline(*SCALED[name], boosted(xgboost.XGBRegressor)))
    served = converted(model.fit(FRAME[NUMBERS].astype(FLOAT32), SCORE))
    for dtypes in DTYPES:
        frame = FRAME[NUMBERS].astype(dtypes)
        assert_same(served, model, frame[NUMBERS[::-1]].assign(id=1.0), frame)


def test_float32_is_followed_in_each_form_of_rows():
    frame = FRAME[NUMBERS].astype(FLOAT32)
    model = make_pipeline(preprocessing.StandardScaler(), ensemble.RandomForestRegressor(9))
    served, frame = converted(model.fit(frame, SCORE)), HELD_OUT[NUMBERS].astype(FLOAT32)
    assert np.abs(model.predict(frame) - model.predict(frame.astype(float))).max() > 1e-3
    for given in (frame.to_numpy(), frame.to_records(), dict(frame.items())):
        assert_same(served, model, given, frame)
    assert_same(served, model, {"numbers": frame.to_numpy()}, frame)
    assert_same(served, model, frame.to_dict("records"), frame.astype(float))
    for read_as_float64 in ([*frame.to_numpy()], frame.astype("Float32")):
        assert_same(served, model, read_as_float64)


def test_a_dtype_that_the_graph_cannot_follow_is_refused(monkeypatch):
    frame = FORMS["full"](FRAME)
    columns = make_column_transformer((logarithm, ["calls"]), (SCALED["standard"][0], ["age"]))
    products = preprocessing.PolynomialFeatures(2)
    model = make_pipeline(columns, products, boosted(xgboost.XGBRegressor)).fit(frame, SCORE)
    served = converted(model)
    assert_same(served, model, frame.astype({"age": "float32", "monthly spend": "float16"}))
    for name, dtype in (
        ("calls", "int16"),
        ("calls", "Float32"),
        ("calls", "float32"),
        ("age", "float16"),
    ):
        with pytest.raises(ValueError, match=f"'{name}' has a narrow dtype"):
            served.predict(frame.astype({name: dtype}))

    # As if another release of scikit-learn rounded otherwise.
    monkeypatch.setattr("onnxd.worker.export.tables.dtypes._rounded", lambda graph, value: value)
    model = make_pipeline(preprocessing.StandardScaler(), boosted(xgboost.XGBRegressor))
    served = converted(model.fit(frame, SCORE))
    assert_same(served, model, frame)
    with pytest.raises(ValueError, match="'age' has a narrow dtype"):
        served.predict(frame.astype(FLOAT32))


def test_columns_that_are_named_by_numbers_are_matched_by_name():
    frame = FORMS["full"](FRAME).set_axis([2, 0, 1], axis=1)
    model = boosted(xgboost.XGBRegressor).fit(frame, SCORE)
    assert_same(converted(model), model, frame[[0, 1, 2]], frame)
