"""What the converters of scikit-learn, XGBoost and LightGBM write, against onnxruntime."""

import warnings
from functools import cache

import numpy as np
import pytest

from tests.support import noise
from tests.support.onnx_ml import assert_like_onnxruntime

pytestmark = pytest.mark.peers

X = noise(400, 6) * np.float32([1, 1, 1, 10, 0.1, 1]) + np.float32([0, 0, 0, 50, 0, 0])
VALUE = X[:, 0] * X[:, 1] + X[:, 2] + 0.3 * noise(400)
TWO, THREE = (VALUE > 0).astype(np.int64), np.digitize(VALUE, [-0.5, 0.5])
NAMES = np.array(["low", "même", "high"], object)[THREE]
HOLED = np.where(noise(400, 6, seed=1) > 1, np.nan, X)
CODED = np.column_stack([HOLED, THREE * 3 + np.arange(400) % 4]).astype(np.float32)
TRAINING = slice(250)


@cache
def pipelines():
    """Each with its features and its targets."""
    from sklearn import (
        decomposition,
        ensemble,
        feature_selection,
        impute,
        linear_model,
        naive_bayes,
        neural_network,
        preprocessing as p,
        svm,
        tree,
    )
    from sklearn.feature_extraction import text

    posts = NAMES + ", and " + NAMES[::-1] + " Word" + TWO.astype(str).astype(object)
    words = np.column_stack([NAMES, (X[:, 0] > 0).astype(str)]).astype(object)
    words[-1] = "unseen"
    return {
        "logistic": ([p.StandardScaler(), linear_model.LogisticRegression()], X, NAMES),
        "forest": ([impute.SimpleImputer(), ensemble.RandomForestClassifier(20)], HOLED, THREE),
        "forest of two classes": ([ensemble.RandomForestClassifier(10)], X, TWO),
        "boosting": ([ensemble.GradientBoostingClassifier(n_estimators=15)], X, NAMES),
        "boosting of two classes": ([ensemble.GradientBoostingClassifier(n_estimators=15)], X, TWO),
        "extra trees": ([ensemble.ExtraTreesRegressor(10)], X, np.stack([VALUE, TWO], 1)),
        "svc": ([p.MinMaxScaler(), svm.SVC(probability=True)], X, THREE),
        "svr": ([p.RobustScaler(), svm.SVR()], X, VALUE),
        "ridge": ([p.Normalizer(), decomposition.PCA(4), linear_model.Ridge()], X, VALUE),
        "categories": (
            [p.OneHotEncoder(handle_unknown="ignore"), tree.DecisionTreeClassifier()],
            words,
            TWO,
        ),
        "text": (
            [text.TfidfVectorizer(ngram_range=(1, 2)), naive_bayes.MultinomialNB()],
            posts,
            TWO,
        ),
        "bayes": ([feature_selection.SelectKBest(k=3), naive_bayes.GaussianNB()], X, NAMES),
        "perceptron": ([p.Binarizer(), neural_network.MLPClassifier(8, max_iter=20)], X, THREE),
    }


@pytest.mark.parametrize(
    "name",
    [
        *("logistic", "forest", "forest of two classes", "boosting", "boosting of two classes"),
        *("extra trees", "svc", "svr", "ridge", "categories", "text", "bayes", "perceptron"),
    ],
)
def test_a_scikit_learn_pipeline(name, device):
    from skl2onnx import to_onnx
    from sklearn.pipeline import make_pipeline

    steps, x, y = pipelines()[name]
    for step in (step for step in steps if hasattr(step, "random_state")):
        step.random_state = 0
    with warnings.catch_warnings(action="ignore"):
        fitted = make_pipeline(*steps).fit(x[TRAINING], y[TRAINING])
        options = {type(steps[0]): {"locale": "C"}} if name == "text" else None
        model = to_onnx(fitted, x[:1].astype(str) if x.dtype == object else x[:1], options=options)
    assert_like_onnxruntime(model, {"X": x}, device)


@pytest.mark.parametrize("y", [TWO, THREE, VALUE], ids=["two", "three", "value"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_with_missing_values(library, y, device):
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    options = {"n_estimators": 12, "n_jobs": 1, "random_state": 0}
    if library == "xgboost":
        from xgboost import XGBClassifier, XGBRegressor

        fitted = (XGBRegressor if y is VALUE else XGBClassifier)(**options)
        fitted.fit(CODED[TRAINING], y[TRAINING])
    else:
        from lightgbm import LGBMClassifier, LGBMRegressor

        options |= {"verbose": -1, "min_data_per_group": 5}
        fitted = (LGBMRegressor if y is VALUE else LGBMClassifier)(**options)
        fitted.fit(CODED[TRAINING], y[TRAINING], categorical_feature=[6])
    convert = getattr(onnxmltools, f"convert_{library}")
    model = convert(fitted, initial_types=[("X", FloatTensorType([None, 7]))])
    assert_like_onnxruntime(model, {"X": CODED}, device)
