"""A small table with texts and gaps, for models of scikit-learn, LightGBM and XGBoost."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBERS, TEXTS = ["age", "monthly spend", "calls"], ["plan", "city"]


def customers(count=400, seed=0):
    """The features, and a number that depends on them all."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, count).astype(float),
            "plan": rng.choice(["basic", "plus", "pro"], count),
            "monthly spend": rng.lognormal(3, 1, count).round(2),
            "city": rng.choice(["Köln", "Oslo", "東京", "Lima", "Pune", "Cork"], count),
            "calls": rng.poisson(2, count),
        }
    )
    score = frame.age / 30 + np.log(frame["monthly spend"]) - frame.calls / 2
    score += 2 * frame.city.isin(["Köln", "Lima", "Cork"]) - (frame.plan == "pro")
    for name in ("age", "city"):
        is_gap = rng.random(count) < 0.1
        frame.loc[is_gap, name] = np.nan
        score += is_gap
    return frame, score.to_numpy() + rng.normal(0, 0.5, count)


def with_categories(frame):
    return frame.astype(dict.fromkeys(TEXTS, "category"))


def prepared(estimator, scaler=None, encoder=None, **options):
    """The usual Pipeline: impute, scale and encode."""
    numbers = make_pipeline(SimpleImputer(strategy="median"), scaler or StandardScaler())
    encoder = encoder or OneHotEncoder(handle_unknown="ignore")
    texts = make_pipeline(SimpleImputer(strategy="most_frequent"), encoder)
    columns = make_column_transformer((numbers, NUMBERS), (texts, TEXTS), **options)
    return make_pipeline(columns, estimator)
