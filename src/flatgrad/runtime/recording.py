"""Records a graph's forward and backward passes for one batch layout. A chain is a graph like any other."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from flatgrad.core.autodiff import derive
from flatgrad.core.expr import as_expr, equal, where
from flatgrad.core.ops import Ops
from flatgrad.core.params import Param
from flatgrad.core.tensor import Tensor
from flatgrad.errors import FlatgradError, ShapeError
from flatgrad.graph.structure import Graph, Node, blaming
from flatgrad.graph.walking import enter, tied_params
from flatgrad.layers.base import Pretrainable
from flatgrad.layers.context import CarriedState, Context, NetworkStep, Target, example_mask
from flatgrad.runtime.indices import integer_ports
from flatgrad.runtime.validation import BatchLayout


class Pass:
    """One recording. After `forward`, `values` holds every input and vertex's activations by name.

    Attributes:
        indices: The inputs that are loaded as integers. Embeddings read these, and other layers their floats.
        head_losses: The summed loss of each output that has labels, before its `loss_weight`.
    """

    def __init__(
        self,
        ops: Ops,
        graph: Graph,
        params: Tensor,
        gradients: Tensor,
        layout: BatchLayout,
        *,
        channels_last: bool,
        carried: CarriedState | None = None,
    ) -> None:
        self.ops, self.graph, self.params, self.gradients = ops, graph, params, gradients
        self.channels_last = channels_last
        ops.label = "batch"
        integers = integer_ports(graph, ops.backend.dtype)
        self.loaded = {port: ops.load(port, shape, np.int64 if port in integers else None) for port, shape in layout}
        self.indices: dict[str, Tensor] = {}
        self.step = NetworkStep(ops, layout[0][1][0], carried)
        self.targets: dict[str, Target] = {}
        self.head_losses: dict[str, Tensor] = {}
        self.connect_inputs()

    def connect_inputs(self) -> None:
        """From what is `loaded`, which may be replaced until `forward`."""
        ops, graph = self.ops, self.graph
        for name in graph.inputs:
            if "columns/" + name in self.loaded:
                x = ops.zeros(self.step.batch_size, *graph.inputs[name])
                self.step.sparse[x] = self.loaded["columns/" + name], self.loaded["values/" + name]
            else:
                x = self.inward(self.loaded["x/" + name])
            if x.dtype.kind == "i":
                self.indices[name], x = x, ops.compute(x, ops.backend.dtype)
            is_ordered = self.channels_last or x.ndim == 2 or x.shape[1] == 1
            self.step.inputs[name] = x if is_ordered else ops.assign(ops.activations(x.shape), x)
            self.step.input_masks[name] = self._factor("mask/" + name, x.ndim)
        self.values = dict(self.step.inputs)
        self.masks = dict(self.step.input_masks)

    @property
    def rows(self) -> int:
        """What the score and the gradient are divided by: the rows of the first labels, which a reshape may change."""
        return next((target.labels.shape[0] for target in self.targets.values()), self.step.batch_size)

    def inward(self, tensor: Tensor) -> Tensor:
        """From the user's axis order to channels first."""
        return tensor.moveaxis(-1, 1) if self.channels_last else tensor

    def outward(self, tensor: Tensor) -> Tensor:
        return tensor.moveaxis(1, -1) if self.channels_last else tensor

    def forward(self, *, training: bool, until: str | None = None) -> None:
        """Record all vertices, or those in front of `until`."""
        for name, node in self.graph.nodes.items():
            if name == until:
                return
            self.ops.label = f"{name} forward"
            with blaming(name, node.vertex):
                ctx, inputs = self.enter(node, training=training)
                if name in self.graph.heads and (target := self._target(node, inputs[0])):
                    self.targets[name] = target
                    ctx = replace(ctx, target=target)
                with self._own_loss(name) if ctx.target else nullcontext():
                    flow = node.vertex.apply(ctx, *inputs)
            self.values[name], self.masks[name] = flow.value, flow.mask

    @contextmanager
    def _own_loss(self, name: str) -> Iterator[None]:
        """Around an output layer, which adds to the step's loss. The only one, with no weight, needs no sum apart."""
        ops, total, weight = self.ops, self.step.loss, self.graph.heads[name].loss_weight
        is_apart = len(self.graph.heads) > 1 or weight != 1
        own = self.step.loss = self.head_losses[name] = ops.assign(ops.empty((1,)), 0) if is_apart else total
        yield
        self.step.loss = total
        if is_apart and weight:
            ops.add_to(total, own * weight)

    def pretrain(self, name: str) -> None:
        """Record one layer's own loss, behind the vertices in front of it at inference."""
        node = self.graph.nodes[name]
        layer = node.vertex
        assert isinstance(layer, Pretrainable)
        self.forward(training=False, until=name)
        self.ops.label = f"{name} pretraining"
        with blaming(name, layer):
            ctx, (x,) = self.enter(node, training=True)
            layer.pretrain(*layer.disturbed(replace(ctx, target=Target(x, None, None)), x)[:2])

    def enter(self, node: Node, *, training: bool) -> tuple[Context, list[Tensor]]:
        """A node's context and inputs, after its preprocessor."""
        params = self._own_params(node.name) | tied_params(node, self._own_params)
        grads = {key: self.ops.empty_like(view) for key, view in params.items()}
        return enter(
            Context(self.step, node.name, training, params, grads), node, self.values, self.masks, self.indices
        )

    def _own_params(self, name: str) -> dict[str, Tensor]:
        return {param.spec.key: param.view(self.params) for param in self.graph.nodes[name].params}

    def backward(
        self, errors: Mapping[str, Tensor] | None = None, *, chosen: Callable[[Param], bool] | None = None
    ) -> dict[str, Tensor]:
        """Record the gradient of the loss, and of outputs with these `errors`. Returns the inputs' gradients.

        The gradient vector is filled for the `chosen` parameters, by default all. Frozen ones get 0.
        """
        ops, inputs = self.ops, self.step.inputs
        params = [(param, slice(param.start, param.stop)) for param in filter(chosen, self.graph.params)]
        trained = [run for param, run in params if not param.spec.frozen]
        seeds = [(self.step.loss, as_expr(1)), *((self.values[name], error) for name, error in (errors or {}).items())]
        variables, homes = ([flat[run] for run in trained] for flat in (self.params, self.gradients))
        try:
            found = derive(ops, ops.tape, seeds, [*variables, *inputs.values()], homes)
        except FlatgradError:
            name = ops.label.rpartition(" ")[0]
            with blaming(name, self.graph.nodes[name].vertex):
                raise
        reached = {run.start for run, gradient in zip(trained, found, strict=False) if gradient is not None}
        for param, run in params:
            if run.start not in reached:
                ops.label = f"{param.layer} backward"
                ops.assign(self.gradients[run], 0)
        pairs = zip(inputs.items(), found[len(trained) :], strict=True)
        return {name: ops.zeros(*x.shape) if dx is None else dx for (name, x), dx in pairs}

    def _factor(self, port: str, ndim: int) -> Tensor | None:
        """A mask or weight for values of rank `ndim`, with an axis for the channels."""
        if (factor := self.loaded.get(port)) is None:
            return None
        if (column := example_mask(factor)) is not None:
            return column.with_rank(ndim)
        # Features of rank 2 with a wide mask are a sequence of indices.
        has_channels = factor.ndim == ndim and not (ndim == 2 and port.startswith("mask/"))
        return self.inward(factor) if has_channels else factor[:, None]

    def _target(self, node: Node, x: Tensor) -> Target | None:
        if (classes := self.loaded.get("classes/" + node.name)) is not None:
            loss = self.graph.heads[node.name].loss_function
            candidates = self.ops.constant([np.arange(loss.label_width(node.shape[0]))], classes.dtype).with_rank(
                x.ndim
            )
            labels = self.ops.activations((classes.shape[0], candidates.size, *classes.shape[1:]), like=x)
            self.ops.assign(labels, where(equal(classes[:, None], candidates), 1, loss.negative_label))
        elif (dense := self.loaded.get("y/" + node.name)) is not None:
            labels = self.inward(dense)
            labels = self.ops.assign(self.ops.activations(labels.shape, like=x), labels) if x.ndim > 2 else labels
        else:
            return None
        if labels.shape[0] != x.shape[0]:
            raise ShapeError(f"It computes {x.shape[0]} rows, but the labels have {labels.shape[0]}.")
        mask, weight = (self._factor(f"{role}/{node.name}", x.ndim) for role in ("label_mask", "sample_weight"))
        return Target(labels, mask, weight, classes is not None, bool(self.graph.heads[node.name].dl4j_masks))
