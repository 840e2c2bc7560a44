"""What all recurrent layers share: the order in memory, the effect of a mask on the state, and the two directions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto

from flatgrad.core.expr import Expr, where
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ShapeError, UnsupportedError
from flatgrad.layers.base import Flow, Vertex
from flatgrad.layers.context import Context, fit_mask, masked


def by_step(x: Tensor) -> Tensor:
    """`(N, C, T)` viewed as `(T, N, C)`."""
    return x.transpose(2, 0, 1)


def by_example(x: Tensor) -> Tensor:
    """`(T, N, C)` viewed as `(N, C, T)`."""
    return x.transpose(1, 2, 0)


def time_major(ops: Ops, x: Expr) -> Tensor:
    """`(N, C, T)` with each step's values together in memory. A product of it is laid out so too."""
    return ops.arrange(x, (2, 0, 1))


def step_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """The mask of the sequences `x` as `(N, 1, T)`."""
    shape = (x.shape[0], 1, x.shape[2])
    return None if mask is None else fit_mask(mask, shape).broadcast_to(shape)


class MaskedSteps(Enum):
    """What a masked step does to a recurrent state."""

    HOLDS = auto()
    RESETS = auto()
    IS_IGNORED = auto()


def recur(
    ctx: Context,
    cell: Callable[..., Sequence[Expr]],
    inputs: Tensor,
    widths: Mapping[str, int],
    padding: MaskedSteps,
    *,
    carries: bool = True,
    stateful_rows: int | None = None,
    start: tuple[Tensor, ...] = (),
    gives_all: bool = False,
) -> Expr:
    """The first state after each step of `cell(input, *states)`, which gives the next states.

    Without a `start`, they begin at 0, or as the last run left them if this one goes on with the same sequences. With
    `gives_all`, the result has them all, joined along the features.
    """
    ops, rows = ctx.ops, inputs.shape[0]
    mask = None if padding is MaskedSteps.IS_IGNORED else step_mask(ctx.mask, inputs)

    def step(olds: tuple[Tensor, ...], items: tuple[Tensor, ...]) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        news = cell(items[0], *olds)
        if mask is not None:
            pairs = zip(news, olds, strict=True)
            news = [
                where(items[1] > 0, new, old) if padding is MaskedSteps.HOLDS else new * items[1] for new, old in pairs
            ]
        return tuple(news), tuple(news if gives_all else news[:1])

    carried = [ctx.carried(slot, (rows, width)) if carries else None for slot, width in widths.items()]
    if stateful_rows and not (ctx.step.carried and ctx.step.carried.is_stream):
        carried = _remembered(ctx, rows, widths, stateful_rows)
    first = [
        ops.zeros(rows, width) if kept is None else kept for kept, width in zip(carried, widths.values(), strict=True)
    ]
    if start and ctx.step.carried is not None:
        raise UnsupportedError("It is given its starting state, so it cannot also go on from an earlier call.")
    last, ys = ops.scan(step, start or tuple(first), (inputs,) if mask is None else (inputs, mask))
    y = ys[0] if len(ys) == 1 else ops.concat(ys)
    for kept, state in zip(carried, last, strict=True):
        if kept is not None:
            ops.assign(kept, state)
    return masked(y, mask if padding is MaskedSteps.HOLDS and not ctx.shows_masked else None)


def _remembered(ctx: Context, rows: int, widths: Mapping[str, int], wanted: int) -> list[Tensor | None]:
    """Where a stateful layer keeps its states."""
    if ctx.step.memory is None:
        raise UnsupportedError(
            "It is stateful, but here nothing outlives a call. For one that starts from zero, use "
            f"Transfer(net).configure({ctx.name!r}, stateful_rows=None).build()."
        )
    if rows != wanted:
        raise ShapeError(
            f"It is stateful, for batches of {wanted} sequences, but gets one of {rows}. Give a multiple of {wanted} "
            f"rows, and call fit with batch_size={wanted} and shuffle=False."
        )
    return [ctx.step.memory.tensor(ctx.name, slot, (wanted, width)) for slot, width in widths.items()]


def both_directions(
    run: Callable[[Context, Tensor], Flow], contexts: Sequence[Context], x: Tensor, join: Vertex
) -> Flow:
    """Join the results of `run`, a layer's `apply`, from the first step to the last and from the last to the first."""
    ctx, opposite = contexts
    opposite = replace(opposite, name=f"{opposite.name} backwards")  # a stateful layer keeps a state for each
    if ctx.step.carried is not None:
        raise UnsupportedError(
            "It reads whole sequences, so it cannot go on from an earlier part of one. "
            "Set tbptt_length to None, and call predict instead of rnn_time_step."
        )
    mask = step_mask(ctx.mask, x)
    ahead = run(ctx, x)
    back = run(opposite.with_mask(None if mask is None else _turned(mask)), _turned(x))
    return Flow(join.apply(replace(ctx, masks=(None, None)), ahead.value, _turned(back.value)), mask=ahead.mask)


def _turned(x: Tensor) -> Tensor:
    """Sequences with time reversed. Flat features have no time to reverse."""
    return x.flip(2) if x.ndim == 3 else x
