"""Vertices that work along time, and the reshapes between sequences and rows or images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flatgrad.core.checks import normalize_fields
from flatgrad.core.expr import Expr, equal, where
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import known
from flatgrad.errors import ConfigurationError, ShapeError
from flatgrad.layers.base import Flow, Layer, Shape, Vertex, require_rank
from flatgrad.layers.context import Context, example_mask
from flatgrad.layers.scope import in_series
from flatgrad.layers.sequence.timeline import by_example, by_step, step_mask, time_major
from flatgrad.layers.vertices.flatten import Flatten, Unflatten


@dataclass(frozen=True)
class _AlongTime(Vertex):
    mask: bool | str = True

    def __post_init__(self) -> None:
        if not isinstance(self.mask, bool | str):
            raise ConfigurationError(f"mask must be True, False or the name of a network input, but is {self.mask!r}.")

    def _mask(self, ctx: Context, x: Tensor) -> Tensor | None:
        if isinstance(self.mask, bool):
            return step_mask(ctx.mask, x) if self.mask else None
        masks = ctx.step.input_masks
        if self.mask not in masks:
            raise ConfigurationError(f"It takes the mask of input {self.mask!r}, but the inputs are {list(masks)}.")
        return step_mask(masks[self.mask], x)


class LastStep(_AlongTime):
    """Each sequence's last real step, from `(C, T)` to `(C,)`. A sequence with no real step gives 0.

    Attributes:
        mask: True for the mask that comes with the sequences, False for none, or the name of a network input for its.
    """

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 2)
        return shape[:1]

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        ops, mask = ctx.ops, self._mask(ctx, x)
        kept = ctx.kept("last", x.shape[:2]) if ctx.streams(x) else None
        if mask is None:
            y = x[:, :, -1]
        else:
            number = ops.arange(x.shape[2]) + 1
            last = ops.max(where(mask > 0, number, 0), 2)
            y = ops.sum(where(equal(number, last), x, 0), 2)[:, :, 0]
            y = y if kept is None else ops.compute(where(last[:, :, 0] > 0, y, kept))
        if kept is not None:
            ops.assign(kept, y)
        return Flow(y, mask=None)


class ReverseTimeSeries(_AlongTime):
    """Reverses time. Under a mask the real steps swap among their own positions, and the others become 0.

    Attributes:
        mask: As in `LastStep`.
    """

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 2)
        return shape

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        ops, mask = ctx.ops, self._mask(ctx, x)
        if mask is None:
            return x.flip(2)
        rows, width, steps = x.shape
        seen, so_far = ops.scan(lambda count, real: (count + (real > 0),) * 2, ops.zeros(rows, 1), mask)

        def slots(count: Expr) -> Tensor:
            """In a table, the k-th real step of sequence n has row k N + n. All its masked steps have row n."""
            numbers = where(mask > 0, count, 0) * ops.sum(ops.zeros(rows) + 1) + ops.arange(rows).with_rank(3)
            return ops.reshape(by_step(ops.compute(numbers)), steps * rows)

        kept = ops.reshape(by_step(ops.compute(where(mask > 0, x, 0))), steps * rows, width)
        table = ops.scatter(kept, slots(so_far), (steps + 1) * rows)
        return by_example(ops.take(table, slots(seen[..., None] + 1 - so_far)).reshape(steps, rows, width))


def repeated(ops: Ops, x: Tensor, steps: int) -> Tensor:
    """`(N, C)` as the same value at every step."""
    return time_major(ops, x[..., None].broadcast_to((*x.shape, steps)))


class DuplicateToTimeSeries(Vertex):
    """Repeats its first input, `(C,)`, for every step of its second, which gives only the length and the mask."""

    n_inputs = 2

    def output_shape(self, shape: Shape, model: Shape) -> Shape:
        require_rank(shape, 1, advice="Give the features first, and the sequence second.")
        if len(model) > 2:
            raise ShapeError(f"Its second input must be a sequence, but has shape {model}.")
        return (shape[0], model[-1])

    def forward(self, ctx: Context, x: Tensor, model: Tensor) -> Flow:
        return Flow(repeated(ctx.ops, x, model.shape[-1]), mask=ctx.masks[1])


def fold_time(ctx: Context, x: Tensor) -> Flow:
    """`(N, C, T)` as `(T N, C)`, where step t of sequence n is row t N + n."""

    def folded(series: Tensor) -> Tensor:
        return ctx.ops.reshape(by_step(series), x.shape[0] * x.shape[2], series.shape[1])

    mask = step_mask(ctx.mask, x)
    return Flow(folded(x), mask=None if mask is None else folded(mask))


def unfold_time(ctx: Context, x: Tensor, sequences: int) -> Flow:
    """The inverse of `fold_time`."""
    if None not in known((x.shape[0], sequences)) and x.shape[0] % sequences:
        raise ShapeError(f"{x.shape[0]} rows cannot be the steps of {sequences} sequences.")

    def unfolded(rows: Tensor) -> Tensor:
        return by_example(ctx.ops.reshape(rows, x.shape[0] // sequences, sequences, rows.shape[1]))

    mask = example_mask(ctx.mask)
    is_per_row = mask is not None and known(mask.shape)[0] == known(x.shape)[0]
    return Flow(unfolded(x), mask=unfolded(mask) if is_per_row and mask is not None else ctx.mask)


class RnnToFeedForward(Vertex):
    """Makes every step an example: `(N, C, T)` becomes `(T N, C)`, with step t of sequence n in row t N + n."""

    changes_batch = True

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 2)
        return shape[:1]

    def batch_shape(self, steps: Any, *shapes: Shape) -> tuple[Any, Shape]:
        return shapes[0][-1], self.output_shape(*shapes)

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        return fold_time(ctx, x)


class FeedForwardToRnn(Vertex):
    """The inverse of `RnnToFeedForward`. Rows that never were steps become sequences of one step."""

    changes_batch = True

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 1)
        return (shape[0], None)

    def batch_shape(self, steps: Any, *shapes: Shape) -> tuple[Any, Shape]:
        return 1, (self.output_shape(*shapes)[0], steps)

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        return unfold_time(ctx, x, ctx.step.batch_size)


class _Chained(Vertex):
    """A reshape that is made of others."""

    changes_batch = True

    def _parts(self) -> Sequence[Vertex]:
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        for part in self._parts():
            shape = part.output_shape(shape)
        return shape

    def batch_shape(self, steps: Any, *shapes: Shape) -> tuple[Any, Shape]:
        (shape,) = shapes
        for part in self._parts():
            steps, shape = part.batch_shape(steps, shape)
        return steps, shape

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        return in_series(ctx, x, [part.apply for part in self._parts()])


@dataclass(frozen=True)
class RnnToCnn(_Chained):
    """Makes every step an image of `shape`, `(C, H, W)`, channel by channel. The rows are as in `RnnToFeedForward`."""

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        normalize_fields(self, shape=Unflatten(self.shape).shape)

    def _parts(self) -> Sequence[Vertex]:
        return RnnToFeedForward(), Unflatten(self.shape)


@dataclass(frozen=True)
class CnnToRnn(_Chained):
    """The inverse of `RnnToCnn`. `shape` states the images' shape where the network leaves their sizes open."""

    shape: tuple[int, ...] | None = None

    def _parts(self) -> Sequence[Vertex]:
        return Flatten(self.shape), FeedForwardToRnn()


@dataclass(frozen=True)
class Composed(_Chained):
    """Several reshapes, one after another, as one preprocessor."""

    parts: Sequence[Vertex]

    def __post_init__(self) -> None:
        normalize_fields(self, parts=tuple(self.parts))
        for part in self.parts:
            if not isinstance(part, Vertex) or isinstance(part, Layer) or part.n_inputs != 1:
                raise ConfigurationError(f"Composed takes reshapes such as Flatten(), but got {part!r}.")

    def _parts(self) -> Sequence[Vertex]:
        return self.parts


def into_sequences(shape: Shape) -> Vertex | None:
    """The reshape that a layer for sequences needs in front of it."""
    return {1: FeedForwardToRnn(), 2: None}.get(len(shape), CnnToRnn())
