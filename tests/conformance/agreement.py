"""The flatgrad side of a comparison with DL4J, and the bounds within which the two must agree."""

import numpy as np

import flatgrad as fg
from tests.conformance.cases import CASES
from tests.conformance.recording import SEEDS, as_float32, numbered, output_shapes, randomize, read_record

FLOAT32_BOUND, FLOAT64_BOUND = 1e-5, 1e-9


def load_record(name):
    return fg.load(read_record(name).model, conv1d_layout=CASES[name].conv1d_layout, threads=1)


def by_name(names, arrays):
    return arrays and dict(zip(names, arrays, strict=True))


def twins(jvm, configuration, folder):
    """A new network in DL4J, and the same one loaded here."""
    theirs = jvm.build(configuration)
    theirs.save(folder / "twin.zip")
    return fg.load(folder / "twin.zip", threads=1), theirs


def random_twins(jvm, case, folder):
    ours, theirs = twins(jvm, case.configuration, folder)
    randomize(jvm, theirs)
    ours.params = theirs.params
    return ours, theirs


def predict(net, x, mask=None):
    """One array per output, from one per input, as with DL4J."""
    outputs = net.predict(by_name(net.graph.inputs, x), mask=by_name(net.graph.inputs, mask), normalize=False)
    return list(outputs.values()) if isinstance(outputs, dict) else [outputs]


def as_batch(net, x, y, mask=None, label_mask=None):
    inputs, outputs = net.graph.inputs, net.graph.outputs
    return fg.Batch(by_name(inputs, x), by_name(outputs, y), by_name(inputs, mask), by_name(outputs, label_mask))


def fit(net, case, shapes, seeds):
    return np.array(net.fit([as_batch(net, *case.batch(seed, shapes)) for seed in seeds]).scores)


def our_results(net, case):
    """The counterpart of `java_results`."""
    x, mask = case.features(SEEDS[0])
    results = numbered("output", predict(net, x, mask))
    results |= numbered("float32 output", predict(net.copy(dtype="float32"), as_float32(x), as_float32(mask)))
    if case.trains_alike:
        results["scores"] = fit(net, case, output_shapes(results), SEEDS)
        results |= {"params": net.params, "updater state": net.updater.state}
    if case.score_differs:
        del results["scores"]
    return results


def assert_close(ours, theirs, bound=FLOAT64_BOUND, what=""):
    assert np.shape(ours) == np.shape(theirs), what
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, equal_nan=False, err_msg=what)


def assert_agree(ours, theirs):
    for key, values in ours.items():
        if "output" in key and np.ndim(theirs[key]) == 1 < np.ndim(
            values
        ):  # DL4J's one-class scores have no axis of outputs
            values = np.squeeze(values, 1)
        assert_close(values, theirs[key], FLOAT32_BOUND if "float32" in key else FLOAT64_BOUND, key)
