"""PyTorch's recurrent layers, each direction as one loop, and the loss of unaligned sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from flatgrad.core.expr import Expr, sigmoid, tanh, where
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.torch.lowering import Lowering, lowers, rewrites

_IMPOSSIBLE = -1e30


def _cell(ops: Ops, kind: str, weights: Sequence[Any], from_input: Tensor, h: Tensor, c: Any = None) -> list[Expr]:
    _, recurrent, bias, own_bias, projection = weights

    def blocks(z: Tensor, b: Tensor | None, count: int) -> list[Expr]:
        width = z.shape[1] // count
        spans = [slice(i * width, (i + 1) * width) for i in range(count)]
        return [z[:, span] if b is None else z[:, span] + b[span] for span in spans]

    if kind == "gru":
        given, kept = blocks(from_input, bias, 3), blocks(ops.matmul(h, recurrent.T), own_bias, 3)
        reset, update = (sigmoid(given[i] + kept[i]) for i in range(2))
        return [update * h + (1 - update) * tanh(given[2] + reset * kept[2])]
    total = ops.add_product(from_input, h, recurrent.T)
    if kind != "lstm":
        (z,) = blocks(total, bias, 1)
        return [tanh(z) if kind == "rnn_tanh" else where(z <= 0, 0, z)]
    entry, forget, candidate, output = blocks(total, bias, 4)
    new_c = sigmoid(forget) * c + sigmoid(entry) * tanh(candidate)
    new_h = sigmoid(output) * tanh(new_c)
    return [new_h if projection is None else ops.matmul(new_h, projection.T), new_c]


def _sweep(
    ops: Ops,
    kind: str,
    params: Sequence[Tensor],
    x: Tensor,
    first: Sequence[Tensor],
    has_bias: bool,
) -> Any:
    """One direction over `(N, features, T)`: the last states, and the outputs."""
    bias, own_bias = params[2:4] if has_bias else (None, None)
    if bias is not None and own_bias is not None and kind != "gru":
        bias = ops.compute(bias + own_bias)
    # Products are fastest on weights whose outputs lie together, and their gradient gathers in the same layout.
    recurrent = ops.assign(ops.empty(params[1].shape, (1, 0), x.dtype), params[1])
    weights = params[0], recurrent, bias, own_bias, params[-1] if len(params) % 2 else None
    out = ops.empty((x.shape[0], params[0].shape[0], x.shape[2]), (2, 0, 1), x.dtype)
    inputs = ops.einsum("nit,oi->not", ops.arrange(x, (2, 0, 1)), params[0], out=out)

    def step(states: Any, given: Sequence[Tensor]) -> tuple[Any, Expr]:
        new = _cell(ops, kind, weights, given[0], *states)
        return new, new[0]

    return ops.scan(step, tuple(first), (inputs,))


@lowers("lstm gru rnn_tanh rnn_relu")
def _recurrent(cx: Lowering, x: Tensor, *args: Any) -> Any:
    *settings, batch_first = args
    y, *lasts = _layers(cx, x.transpose(0, 2, 1) if batch_first else x.transpose(1, 2, 0), *settings)
    return y.transpose(0, 2, 1) if batch_first else y.transpose(2, 0, 1), *lasts


def _layers(cx: Lowering, x: Tensor, states: Any, params: Sequence[Tensor], *settings: Any) -> list[Tensor]:
    """The outputs for `(N, features, T)` inputs, and the last states."""
    has_bias, layers, dropout, is_training, is_two_way = settings
    ops, directions, states = cx.ops, 1 + is_two_way, [states] if isinstance(states, Tensor) else states
    each, lasts = len(params) // layers // directions, []
    for layer in range(layers):
        if layer and dropout and is_training:
            x = cx.hold(where(cx.uniform(x.shape, x) < dropout, 0, x / (1 - dropout)))
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            turned = [2] * (index % directions)
            own, first = params[index * each : (index + 1) * each], [state[index] for state in states]
            last, y = _sweep(ops, cx.node.name, own, x.flip(*turned), first, has_bias)
            lasts.append(last)
            outputs.append(y.flip(*turned))
        x = ops.concat(outputs) if is_two_way else outputs[0]
    stacked = [cx.empty(state.shape) for state in states]
    for index, last in enumerate(lasts):
        for stack, state in zip(stacked, last, strict=True):
            ops.assign(stack[index], state)
    return [x, *stacked]


@rewrites("_ctc_loss")
def _ctc_loss(log_probs: Any, targets: Any, steps: Any, lengths: Any, blank: int = 0, *_: Any) -> Any:
    """The forward algorithm over the labels with a blank around each, unrolled in time."""
    steps, lengths, (count, batch, _) = torch.as_tensor(steps), torch.as_tensor(lengths), log_probs.shape
    fit = (steps >= 0) & (steps <= count) & (lengths >= 0) & (lengths <= targets.shape[-1])
    torch._assert_async(fit.all(), "a length is negative, or beyond the input or the targets.")
    places = torch.arange(min(targets.shape[-1], count))
    if targets.ndim == 1:
        targets = targets[((lengths.cumsum(0) - lengths)[:, None] + places).clamp(max=len(targets) - 1)]
    labels = torch.where(places < lengths[:, None], targets[:, : len(places)].long(), blank)
    path = pad(torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1), (0, 1), value=blank)
    may_skip = path != pad(path, (2, -2), value=blank)
    emitted = log_probs.gather(2, path.expand(count, -1, -1))
    alpha = pad(log_probs.new_zeros(batch, 1), (0, path.shape[1] - 1), value=_IMPOSSIBLE)
    for t in range(count):
        one, two = (pad(alpha, (shift, -shift), value=_IMPOSSIBLE) for shift in (1, 2))
        reached = torch.logaddexp(torch.logaddexp(alpha, one), torch.where(may_skip, two, _IMPOSSIBLE))
        alpha = torch.where(t < steps[:, None], reached + emitted[t], alpha)
    from_end = 2 * lengths[:, None] - torch.arange(path.shape[1])
    losses = -torch.where((from_end == 0) | (from_end == 1), alpha, _IMPOSSIBLE).logsumexp(1)
    # PyTorch's gradient has this term too, which a log-softmax in front takes out again.
    total = torch.where(torch.arange(count)[:, None] < steps, log_probs.exp().sum(2), 0).sum(0)
    losses = losses + (total - total.detach())
    return torch.where(losses > -_IMPOSSIBLE / 2, torch.inf, losses), alpha.clone()
