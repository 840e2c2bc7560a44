"""Reverse-mode autodiff, from instructions to instructions. Its result can be differentiated again."""

import math
from collections.abc import Sequence

import numpy as np

from flatgrad.core.aliasing import LaterWrites
from flatgrad.core.derivatives import pull_back
from flatgrad.core.expr import Call, Expr, Operand, Sloped, as_expr, equal, rewritten, walk_with_slopes, where
from flatgrad.core.gradient_buffers import GradientBuffers
from flatgrad.core.program import Instruction, Lookup, Loop, Map, Product
from flatgrad.core.recorder import CustomVjp, Recorder, shape_of
from flatgrad.core.sizes import highest
from flatgrad.core.tensor import Storage, Tensor
from flatgrad.errors import ConfigurationError


def derive(
    ops: Recorder,
    tape: Sequence[Instruction],
    seeds: Sequence[tuple[Expr, Operand]],
    variables: Sequence[Tensor],
    into: Sequence[Tensor] = (),
) -> list[Tensor | None]:
    """Record the backward pass of `tape`, and return each variable's gradient, or None where none arrives.

    Args:
        seeds: Pairs of a formula and the gradient at it.
        into: Where the gradients of the first variables go. Those and these are vectors.
    """
    tape, label, backward = list(tape), ops.label, _BackwardPass(ops)
    for index, x in enumerate(variables):
        if not isinstance(x, Tensor):
            raise ConfigurationError("A gradient is taken by a tensor. Make the formula one first, with ops.compute.")
        alone = not x.storage.is_scratch or (ops.rounds is not None and x.storage.rounds == 1)
        backward.buffers.include(x, alone=alone, into=into[index] if index < len(into) else None)
    backward.find_active(tape)
    for value, gradient in seeds:
        backward.pull(shape_of(value), [(value, as_expr(gradient))])
    backward.differentiate(tape)
    ops.label = label
    return [backward.buffers.tensor(x) if backward.buffers.has_gradient(x) else None for x in variables]


class _BackwardPass:
    def __init__(self, ops: Recorder) -> None:
        self.ops, self.buffers, self.later = ops, GradientBuffers(ops), LaterWrites()
        self.active: set[Instruction] = set()
        self.custom_outputs: frozenset[Storage] = frozenset()
        self.loop: Loop | None = None

    def find_active(self, tape: Sequence[Instruction]) -> None:
        """Activity analysis: note the instructions that depend on a variable, and give their results buffers."""
        for instruction in tape:
            if isinstance(instruction, Loop | CustomVjp):
                known = -1
                while known != len(self.active):  # a round may read what the one before it wrote
                    known = len(self.active)
                    self.find_active(instruction.body)
            if isinstance(instruction, Loop) or instruction in self.active:
                continue
            sources: Sequence[Expr] = instruction.inputs if isinstance(instruction, CustomVjp) else instruction.reads
            if isinstance(instruction, Map):
                sources = [value for _, value, how in instruction.statements if how != "flag"]
            if any(map(self.buffers.find, walk_with_slopes(sources))):
                self.active.add(instruction)
                for target in instruction.writes:
                    self.buffers.include(target)

    def differentiate(self, tape: Sequence[Instruction]) -> None:
        for instruction in reversed(tape):
            if isinstance(instruction, CustomVjp):
                self._custom_vjp(instruction)
            elif isinstance(instruction, Loop):
                self._loop(instruction)
            elif instruction not in self.active or not self._is_reached(*instruction.writes):
                self.later.note(instruction, self.loop)
            else:
                self._enter(instruction)
                lasting = [view for view in instruction.writes if not self.later.change(view, self.loop)]
                self.later.check(instruction, self.loop)
                if isinstance(instruction, Map):
                    self._map(instruction, set(lasting))
                elif isinstance(instruction, Product):
                    self._product(instruction)
                elif isinstance(instruction, Lookup) and self.buffers.find(instruction.reads[0]):
                    self.buffers.add_rows(instruction)

    def pull(
        self, shape: tuple[int, ...], seeds: Sequence[tuple[Expr, Expr]], stored: dict[Expr, Expr] | None = None
    ) -> None:
        """Take gradients at formulas to their tensors. What is `stored` is read rather than computed again."""
        cotangents: dict[tuple, tuple[Tensor, Expr]] = {}
        for tensor, cotangent in pull_back(seeds, self.buffers.find).items():
            assert isinstance(tensor, Tensor)
            cotangents[tensor.key] = (
                tensor,
                cotangents[tensor.key][1] + cotangent if tensor.key in cotangents else cotangent,
            )
        if cotangents and math.prod(shape):
            tensors, values = zip(*cotangents.values(), strict=True)
            self.buffers.add(shape, list(zip(tensors, rewritten(values, (stored or {}).get), strict=True)))

    def _is_reached(self, *views: Tensor) -> bool:
        return any(view.storage not in self.custom_outputs and self.buffers.has_gradient(view) for view in views)

    def _enter(self, instruction: Instruction) -> None:
        name, _, phase = instruction.label.rpartition(" ")
        self.ops.label = f"{name} backward" if phase == "forward" else instruction.label

    def _map(self, instruction: Map, lasting: set[Tensor]) -> None:
        seeds, stored = [], dict[Expr, Expr]()
        for target, value, how in instruction.statements:
            if how == "set" and isinstance(value, Call) and target in lasting:
                stored[value] = target
                if isinstance(value, Sloped) and value.slopes and isinstance(value.args[0], Call):
                    stored[value.args[0]] = target
            if how != "flag" and self._is_reached(target):
                gradient = self.buffers.formula(target)
                if how == "max":
                    gradient = where(self._is_first_peak(instruction.shape, target, value), gradient, 0)
                seeds.append((value, gradient))
        self.pull(instruction.shape, seeds, stored)

    def _is_first_peak(self, shape: tuple[int, ...], peak: Tensor, value: Expr) -> Expr:
        """Of values that tie for a maximum, the first in row-major order gets the whole gradient."""
        kept = (1,) * (len(shape) - peak.ndim) + peak.shape
        sizes = [size if count == 1 else 1 for size, count in zip(shape, kept, strict=True)]
        count = math.prod(sizes)
        dtype = np.int64 if highest(count) > 2**24 else None
        priority = self.ops.constant(np.arange(highest(count), 0, -1), dtype)[:count].reshape(*sizes)
        first = self.ops.max(where(value >= peak, priority, 0), out=self.ops.empty_like(peak, dtype=dtype))
        return equal(first, priority)

    def _product(self, product: Product) -> None:
        out, a, b = product.out, product.a, product.b

        def gradient(own: Tensor, other: Tensor) -> Tensor:
            """An axis that only one operand has is summed over, so the gradient is the same all along it."""
            sizes = zip(out.shape, own.shape, other.shape, strict=True)
            return self.buffers.tensor(out).broadcast_to([n if (m, k) == (1, 1) else m for m, n, k in sizes])

        if self.buffers.find(b):
            self.buffers.add_product(b, a, gradient(b, a), "b")
        if self.buffers.find(a):
            self.buffers.add_product(a, gradient(a, b), b, "a")

    def _loop(self, loop: Loop) -> None:
        body = CustomVjp.unfolded(loop.body)
        if not self._is_reached(*loop.writes):
            for instruction in body:
                self.later.note(instruction, loop)
            return
        self._enter(loop)
        read: set[Storage] = set()
        for instruction in body:
            self.later.note(instruction, loop, first_round=1)
            read.update(view.storage for view in instruction.reads)
            for view in instruction.writes:
                if view.storage in read and self.buffers.find(view):  # a state: its gradient comes from the next round
                    self.buffers.start_at_zero(view)
        with self.buffers.reversing(Loop(loop.count, tuple(body))):
            self.loop = loop
            self.differentiate(loop.body)
            self.loop = None

    def _custom_vjp(self, given: CustomVjp) -> None:
        # Other values of the body get a gradient only where an earlier backward pass has read them.
        outer = self.custom_outputs
        self.custom_outputs = outer | {output.storage for output in given.outputs}
        self.differentiate(given.body)
        self.custom_outputs = outer
        if given in self.active and self._is_reached(*given.outputs):
            self._enter(given)
            gradients = given.backward(
                *(self.buffers.formula(y) if self._is_reached(y) else None for y in given.outputs)
            )
            for x, gradient in zip(given.inputs, gradients, strict=True):
                if gradient is not None:
                    self.pull(shape_of(x, as_expr(gradient)), [(x, as_expr(gradient))])
