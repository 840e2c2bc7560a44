"""Both exports of the models that DL4J recorded and that people saved."""

import warnings

import numpy as np
import pytest

import flatgrad as fg
from tests.formats.export.cases import as_dict, assert_same_outputs
from tests.formats.export.runtime import Exported
from tests.support import SHARED, needs_shared

pytestmark = needs_shared

PATTERNS = ("recordings/*/*.zip", "user-models/*.zip", "user-models/*.bin")
PATHS = sorted(path for pattern in PATTERNS for path in SHARED.glob(pattern))


def fits(net, shapes):
    try:
        net.graph.shapes_for(shapes)
    except fg.ShapeError:
        return False
    return True


def inputs_for(net, path):
    """The recorded inputs, or else random ones of a size that the network takes."""
    if (recording := path.with_name("expected.npz")).exists():
        with np.load(recording) as arrays:
            x = arrays["predict_x" if "predict_x" in arrays else "train_x"][:4]
        return dict.fromkeys(net.graph.inputs, x.astype(np.float32))
    choices = (
        {name: tuple(n or size for n in shape) for name, shape in net.graph.inputs.items()} for size in range(64, 0, -1)
    )
    shapes = next(shapes for shapes in choices if fits(net, shapes))
    return {name: np.random.default_rng(0).random((3, *shape), np.float32) for name, shape in shapes.items()}


@pytest.fixture(scope="module", params=PATHS or [None], ids=lambda path: path and f"{path.parent.name}/{path.name}")
def loaded(request):
    with warnings.catch_warnings(action="ignore", category=fg.FlatgradWarning):
        net = fg.load(request.param)
    if net.normalizer is not None:
        net.normalizes = True  # a file from Java does not say
    x = inputs_for(net, request.param)
    return net, x, as_dict(net, net.predict(x))


def test_onnx_runtime_predicts_the_same(loaded):
    net, x, expected = loaded
    assert_same_outputs(net, Exported(net).predict(x), {name: y.astype(np.float32) for name, y in expected.items()})


def test_the_pytorch_module_predicts_the_same(loaded):
    pytest.importorskip("torch", reason="PyTorch is not installed")
    net, x, expected = loaded
    outputs = as_dict(net, fg.to_torch(net)(x))
    assert_same_outputs(net, {name: y.detach().numpy() for name, y in outputs.items()}, expected)
