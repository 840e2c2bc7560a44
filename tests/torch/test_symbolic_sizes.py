"""Lowerings on symbolic sizes: one program serves other sizes, and gives PyTorch's values and gradients there."""

import math

import pytest
import sympy
import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from flatgrad.backends import make_backend
from flatgrad.core.autodiff import derive
from flatgrad.core.ops import Ops
from flatgrad.core.sizes import Symbols
from flatgrad.core.step import Step
from flatgrad.torch.graph import AtenCall, Value
from flatgrad.torch.lowering import Lowering, numpy_type
from flatgrad.torch.operators import LOWERINGS

DECOMPOSITIONS = {
    op: function
    for op, function in {**decomposition_table, **core_aten_decompositions()}.items()
    if getattr(op, "namespace", "") == "aten" and op.overloadpacket.__name__ not in LOWERINGS
}


def recorded(function, examples, sizes):
    """The graph, with a `Size` for each of `sizes` that its shapes show."""
    graph = make_fx(function, DECOMPOSITIONS, tracing_mode="symbolic")(*examples).graph

    def size(number):
        if not isinstance(number, torch.SymInt):
            return number
        free = list(number.node.expr.free_symbols)
        hints = [number.node.shape_env.guarding_hint_or_throw(each) for each in free]
        return sympy.lambdify(free, number.node.expr, [])(*(sizes.get(hint, hint) for hint in hints))

    def value(example):
        return Value(tuple(map(size, example.shape)), example.dtype) if torch.is_tensor(example) else size(example)

    values, nodes = {}, []
    for node in graph.nodes:
        args, kwargs = tree_map_only(torch.fx.Node, values.get, (node.args, node.kwargs))
        if getattr(node.target, "__name__", "") == "getitem":
            values[node] = args[0][args[1]]
        elif node.op != "output":
            values[node] = tree_map_only((torch.Tensor, torch.SymInt), value, node.meta["val"])
            if node.op != "placeholder" and isinstance((results := tree_leaves(values[node]))[0], Value):
                nodes.append(AtenCall(node.target.overloadpacket.__name__, args, dict(kwargs), results, ""))
    return [values[node] for node in graph.nodes if node.op == "placeholder"], nodes, args[0]


def graph_attention(x, edges):
    source, target = edges[0], edges[1]
    h = x.view(x.shape[0], 2, 3)
    scores = F.leaky_relu(h.sum(2).index_select(0, source) + h.mean(2)[target], 0.2)
    index, empty = target[:, None].expand_as(scores), x.new_zeros(x.shape[0], 2)
    weights = (scores - empty.scatter_reduce(0, index, scores, "amax", include_self=False).gather(0, index)).exp()
    weights = weights / empty.scatter_add(0, index, weights).index_select(0, target)
    mixed = torch.zeros_like(h).index_add(0, target, h.index_select(0, source) * weights[..., None])
    both = torch.cat([mixed.flatten(1), x, torch.ones(x.shape[0], 1)], 1)
    return F.cross_entropy(both, torch.arange(x.shape[0]) % 3) + both.amax(0).sum() + both.max(0)[0].sum()


def decoder(table, tokens):
    length, is_real = tokens.shape[1], tokens != 0
    h = (
        F.embedding(tokens, table)
        + F.embedding(is_real.cumsum(1) % 4, table)
        + torch.arange(1, length + 1)[:, None] / 9
    )
    h = F.layer_norm(h, (6,))
    mask = torch.full((length, length), -math.inf).triu(1) + torch.eye(length)
    h = (h @ h.mT + mask).masked_fill(~is_real[:, None], -9).softmax(-1) @ h.repeat(1, 1, 2)[..., 3:9]
    loss = F.cross_entropy((h[:, :-1] @ table.T).flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)
    return loss + h.topk(2, 1)[0].mean() + h.sort(1)[0].cumsum(1).var()


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (graph_attention, lambda n, m: (torch.randn(n, 6), torch.randint(n, (2, m)))),
        (decoder, lambda n, m: (torch.randn(7, 6), torch.randint(7, (n, m)))),
    ],
    ids=["graph attention", "decoder"],
)
@pytest.mark.thorough
def test_one_program_serves_other_sizes(function, make):
    torch.manual_seed(0)
    symbols = Symbols()
    given, nodes, loss = recorded(function, make(11, 23), {n: symbols.variable(n) for n in (11, 23)})
    cx = Lowering(Step(ops := Ops(make_backend("float32"), symbols=symbols)), ops.constant([0, 0]))
    vectors = [ops.argument(i, math.prod(x.shape), numpy_type(x.dtype)) for i, x in enumerate([*given, given[0], loss])]
    cx.values |= {x: vector.reshape(*x.shape) for x, vector in zip(given, vectors, strict=False)}
    cx.lower(cx.needed(nodes, [loss]))
    derive(ops, ops.tape, [(cx.operand(loss), 1)], vectors[:1], vectors[2:3])
    ops.assign(vectors[3], cx.operand(loss))
    program = ops.compile()
    for sizes in ((11, 23), (9, 50), (16, 33)):
        x, indices = make(*sizes)
        gradient, ours = torch.empty_like(x), torch.empty(())
        assert program.bind(sizes).call([each.data_ptr() for each in (x, indices, gradient, ours)])
        (expected := function(x.requires_grad_(), indices)).backward()
        torch.testing.assert_close((ours, gradient), (expected, x.grad), rtol=1e-3, atol=1e-4)
