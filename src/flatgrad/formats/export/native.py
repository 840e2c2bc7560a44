"""Where ONNX has one operator for a whole layer or activation. Each gives None for the cases that it does not cover."""

from collections.abc import Callable
from typing import Any

from flatgrad.core.expr import Expr
from flatgrad.functions.activations import ELU, SELU, LeakyReLU, ReLU, Sigmoid, Tanh
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.context import masked
from flatgrad.layers.prelu import PReLU
from flatgrad.layers.sequence.recurrent import LSTM, Recurrent
from flatgrad.layers.sequence.timeline import MaskedSteps
from flatgrad.layers.spatial.response_norm import LocalResponseNormalization


def _lstm(layer: Recurrent, ctx: Any, x: Any) -> Expr | None:
    if not isinstance(layer, LSTM) or type(layer).recurrence is not LSTM.recurrence:
        return None
    ops, params, width = ctx.ops, ctx.params, layer.n_out
    is_masked = ctx.mask is not None and layer.padding(ctx) is not MaskedSteps.IS_IGNORED
    is_usual = (layer.activation, layer.gate_activation) == (Tanh(), Sigmoid())
    is_usual = is_usual and not (layer.stateful_rows or (layer.recurrent_dropout and ctx.training))
    if is_masked or not is_usual or (layer.has_peepholes and not ops.has_peepholes):
        return None
    # ONNX lists the four blocks, and the three peepholes, in the reverse of DL4J's order.
    matrices = (params["W"], params["RW"][:, : 4 * width], params["b"])
    w, r, b = (m.T.reshape(4, width, m.shape[0]).flip(0).reshape(1, 4 * width, m.shape[0]) for m in matrices)
    inputs = [x.transpose(2, 0, 1), w, r, ops.pad(b[..., 0], [(0, 4 * width)])]
    if layer.has_peepholes:
        inputs += [None, None, None, params["RW"][:, 4 * width :].T.flip(0).reshape(1, 3 * width)]
    return ops.op("LSTM", *inputs, hidden_size=width)[:, 0].transpose(1, 2, 0)


def _batch_norm(layer: BatchNormalization, ctx: Any, x: Any) -> Expr | None:
    if ctx.training:
        return None
    ops, params = ctx.ops, ctx.params
    learned = (params.get(key, ops.constant([[getattr(layer, key)] * x.shape[1]])) for key in ("gamma", "beta"))
    vectors = (ops.compute(row)[0] for row in (*learned, params["mean"], layer.running_variance(params)))
    y = ops.op("BatchNormalization", x, *vectors, epsilon=float(layer.eps))
    return masked(y, None if layer.dl4j_masks or ctx.shows_masked else ctx.mask_for(x))


def _response_norm(layer: LocalResponseNormalization, ctx: Any, x: Any) -> Expr | None:
    if not (layer.alpha and layer.beta):  # which runtimes refuse
        return x * layer.k**-layer.beta
    return ctx.ops.op("LRN", x, size=layer.reach, alpha=layer.alpha * layer.reach, beta=layer.beta, bias=layer.k)


LAYERS: dict[Callable[..., Any], Callable[..., Expr | None]] = {
    Recurrent.forward: _lstm,
    BatchNormalization.forward: _batch_norm,
    LocalResponseNormalization.forward: _response_norm,
    PReLU.forward: lambda layer, ctx, x: ctx.ops.op("PRelu", x, ctx.params["W"]),
}
"""By the pass that they stand for, so a subclass with a pass of its own inherits none."""

ACTIVATIONS: dict[type, Callable[..., Expr | None]] = {
    ReLU: lambda f, ops, z: ops.op("Relu", z) if f == ReLU() else None,
    LeakyReLU: lambda f, ops, z: ops.op("LeakyRelu", z, alpha=float(f.alpha)),
    ELU: lambda f, ops, z: ops.op("Elu", z, alpha=float(f.alpha)),
    SELU: lambda f, ops, z: ops.op("Selu", z),
}
