"""Helpers that many tests share."""

import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"

needs_shared = pytest.mark.skipif(not (SHARED / "recordings").is_dir(), reason="../shared is absent")


def code_of(page):
    """The Python blocks of a Markdown file."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def randomize(net, seed=0, scale=0.5):
    """Move every parameter off its starting value, where zeros and ones would hide mistakes."""
    net.params[:] = np.random.default_rng(seed).normal(0, scale, net.n_params)
    for key, view in net.param_table.items():
        if key.endswith("_var"):
            view[...] = np.abs(view) + 0.5
    return net


def _central_difference(score, values, index, h=1e-6):
    original = values[index]
    values[index] = original + h
    above = score()
    values[index] = original - h
    below = score()
    values[index] = original
    return (above - below) / (2 * h)


def check_gradients(net, x, y, samples=12, **masks):
    """Compare a float64 network's gradient with central differences, at some entries of every trained parameter."""
    assert net.dtype == np.float64
    rows = len(next(iter(y.values())) if isinstance(y, dict) else y)
    net.gradients[:] = np.nan
    net.compute_gradients(x, y, **masks)
    analytic = net.gradients / rows
    assert np.isfinite(analytic).all()
    assert analytic.any()
    rng = np.random.default_rng(0)
    for param in net.graph.params:
        if param.spec.frozen or param.spec.self_updating:
            continue
        chosen = param.start + rng.permutation(param.spec.size)[:samples]
        numeric = [_central_difference(lambda: net.compute_gradients(x, y, **masks), net.params, i) for i in chosen]
        np.testing.assert_allclose(analytic[chosen], numeric, rtol=1e-5, atol=1e-7, err_msg=param.key)


def check_input_gradient(net, x, y, samples=12, **masks):
    """The same for the gradient by a single input, at inference."""
    x = np.array(x, dtype=np.float64, order="C")
    analytic = net.input_gradient(x, y, **masks).ravel() / len(y)
    chosen = np.random.default_rng(0).permutation(x.size)[:samples]
    numeric = [_central_difference(lambda: net.score(x, y, **masks), x.reshape(-1), i) for i in chosen]
    np.testing.assert_allclose(analytic[chosen], numeric, rtol=1e-5, atol=1e-7)
