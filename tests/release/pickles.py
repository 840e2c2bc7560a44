"""Pickles that a release writes, each with its input and what it must go on giving in every later release."""

import lzma
import pickle
import warnings

import numpy as np

import flatgrad as fg
from flatgrad.formats.classes import classes
from flatgrad.metrics import results as metrics
from flatgrad.network.profiling import Profile, Timing
from flatgrad.sklearn import FlatClassifier, FlatRegressor, TableClassifier, TableRegressor
from tests.formats.dl4j.support import as_from_java, saved, small_network
from tests.formats.export.cases import CASES
from tests.release import stored

FOLDER = stored.FOLDER / "pickles"


def read(release, kind):
    """By name, triples of an object, the arguments of `RESULTS[kind]`, and its results."""
    return pickle.loads(lzma.decompress((FOLDER / release / f"{kind}.pickle.xz").read_bytes()))


def write(release):
    (FOLDER / release).mkdir(parents=True, exist_ok=True)
    for kind, subjects in SUBJECTS.items():
        with warnings.catch_warnings(action="ignore"):
            entries = {
                name: (subject, arguments, RESULTS[kind](pickle.loads(pickle.dumps(subject)), *arguments))
                for name, subject, *arguments in subjects()
            }
        (FOLDER / release / f"{kind}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(entries)))
    (FOLDER / release / "classes.txt").write_text("".join(f"{path}\n" for path in _class_paths()))


def _class_paths():
    """As a pickle names them: the classes that are exported, or describe a network, or are handed to users."""
    exported = [value for name in fg.__all__ if isinstance(value := getattr(fg, name), type)]
    results = [Timing, Profile, *(kind for kind in vars(metrics).values() if isinstance(kind, type))]
    kinds = {*exported, *classes().values(), *results, FlatClassifier, FlatRegressor, TableClassifier, TableRegressor}
    paths = (f"{kind.__module__}:{kind.__name__}" for kind in kinds)
    return sorted(path for path in paths if path.startswith("flatgrad.") and ":_" not in path)


def _trained():
    folder = stored.FOLDER / "version-1"
    for name in stored.names_in(folder):
        data = np.load(folder / f"{name}.npz")
        yield name, fg.load(folder / f"{name}.zip"), data["x"], data["y"]
    java = fg.load(as_from_java(saved(small_network())))
    yield "from Java", java, np.random.default_rng(0).normal(size=(3, 5)), np.arange(3)


def _every_layer():
    for name, case in CASES.items():
        net = case.build()
        if b"tests." not in pickle.dumps(net):  # the tests' own classes carry no promise
            yield name, net, case.inputs(net, 4, 8)[0]


def _estimators():
    rng = np.random.default_rng(0)
    x, settings = rng.normal(size=(40, 3)), {"max_iter": 5, "random_state": 0}
    kinds = np.array(["a", "b", "c"])[rng.integers(3, size=40)]
    yield "classifier", FlatClassifier((4,), **settings).fit(x, kinds), x, kinds
    yield "with layers", FlatClassifier(layers=[fg.Dense(4), fg.PReLU()], **settings).fit(x, kinds), x, kinds
    yield "regressor", FlatRegressor((4,), solver="sgd", **settings).fit(x, x[:, 0]), x, x[:, 0]


def _estimator_results(estimator, x, y):
    predict = getattr(estimator, "predict_proba", estimator.predict)
    return {"before": predict(x), "loss": estimator.partial_fit(x, y).loss_, "after": predict(x)}


def _modules():
    return ((name, fg.to_torch(net), x) for name, net, x, _ in _trained())


def _layer_modules():
    return ((name, fg.to_torch(net), x) for name, net, x in _every_layer())


def _layer_module_results(module, x):
    return {name: y.detach().numpy() for name, y in _by_name(module.eval()(x)).items()}


def _columns(rows=120):
    """Numbers with gaps, few and many categories, dates and text, as plain lists: frames' own pickles may change."""
    rng = np.random.default_rng(0)
    size, words = rng.lognormal(size=rows).round(3), ["red", "big", "old", "fast", "dry", "flat", "warm", "new"]
    columns = {
        "size": [None if row % 9 == 0 else value for row, value in enumerate(size.tolist())],
        "town": rng.choice(["Oslo", "Rome", "Graz"], rows).tolist(),
        "shop": [f"shop {number}" for number in rng.integers(45, size=rows)],
        "day": [f"2024-{month:02}-{day:02}" for month, day in rng.integers(1, (13, 29), (rows, 2))],
        "remark": [" ".join(rng.choice(words, 7)) for _ in range(rows)],
    }
    return columns, size * 10 + 5 * (np.array(columns["town"]) == "Oslo")


def _table_estimators():
    x, y = _columns()
    numbers = {name: x[name] for name in ("size", "town", "day")}
    yield "classifier", TableClassifier().fit(x, np.where(y > 12, "high", "low")), x
    yield "regressor", TableRegressor().fit(numbers, y), numbers


def _table_results(estimator, x):
    if isinstance(estimator, TableClassifier):
        return {"predictions": estimator.predict_proba(x), "importances": estimator.feature_importances_}
    return {"predictions": estimator.predict(x), "intervals": estimator.predict_interval(x)}


def _by_name(outputs):
    return outputs if isinstance(outputs, dict) else {"output": outputs}


SUBJECTS = {
    "trained": _trained,
    "layers": _every_layer,
    "estimators": _estimators,
    "tables": _table_estimators,
    "modules": _modules,
    "layer-modules": _layer_modules,
}
RESULTS = {
    "trained": stored.results,
    "layers": lambda net, x: _by_name(net.predict(x)),
    "estimators": _estimator_results,
    "tables": _table_results,
    "layer-modules": _layer_module_results,
    "modules": lambda module, x: {
        "module": module.eval()(x).detach().numpy(),
        "network": fg.from_torch(module, x.shape[1:]).predict(x),
    },
}
