"""Tables of which a batch touches few rows, such as embeddings. The other rows need cost nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flatgrad.core.ops import Ops
from flatgrad.core.params import Param
from flatgrad.core.program import Instruction, Lookup
from flatgrad.core.sizes import highest, typical
from flatgrad.core.tensor import Tensor
from flatgrad.updaters.rules import AdaGrad, Sgd
from flatgrad.updaters.settings import ParamGroup

_ROWS_PER_INDEX = 16
"""A table's rows are scattered in memory, so a pass over all is faster unless there are many more of them."""


@dataclass(frozen=True)
class SparseRows:
    """A parameter whose gradient is 0 outside some rows.

    Attributes:
        table: Its part of the gradient vector, as rows.
        indices: This step's rows. They outlive it, so that the next step can clear them.
    """

    table: Tensor
    indices: Tensor

    def read(self, ops: Ops, vector: Tensor) -> Tensor:
        """These rows of a vector that is laid out as the parameter is."""
        return ops.take(self._view(vector), self.indices)

    def write(self, ops: Ops, vector: Tensor, rows: Tensor) -> None:
        ops.record(Lookup(rows, self._view(vector), self.indices, scatter=True, combine="set"))

    def _view(self, vector: Tensor) -> Tensor:
        return vector.restride(self.table.shape, self.table.strides)


def narrow_to_rows(ops: Ops, groups: Sequence[ParamGroup], gradients: Tensor) -> dict[str, SparseRows]:
    """Find the tables, by key, that the recorded backward pass only adds rows to, and stop clearing them whole."""
    found = {}
    if any(isinstance(each, Lookup) and each.scatter for each in ops.instructions):
        for group in groups:
            for param in group.params:
                if rows := _narrowed(ops, group, param, gradients[param.start : param.stop]):
                    found[param.key] = rows
    return found


def _narrowed(ops: Ops, group: ParamGroup, param: Param, gradient: Tensor) -> SparseRows | None:
    def writes_it(instruction: Instruction) -> bool:
        return any(view.storage is gradient.storage and view.offset in gradient.extent for view in instruction.writes)

    writers = [each for each in ops.instructions if writes_it(each)]
    others = writers[1:]  # the first one clears it
    lookups = [each for each in others if isinstance(each, Lookup) and each.table.size == gradient.size]
    if not lookups or len(lookups) < len(others) or len({each.table.key for each in lookups}) > 1:
        return None
    table, count, settings = lookups[0].table, sum(each.indices.size for each in lookups), group.settings
    takes_norms = any(word in (settings.gradient_normalization or "") for word in ("_l2_", "_norm"))
    is_exact = type(settings.rule_for(param.spec)) in (Sgd, AdaGrad) and not any(
        settings.regularization_for(param.spec)[:3]
    )
    pays = is_exact and not takes_norms and typical(count) * _ROWS_PER_INDEX < table.shape[0]
    if not (pays or getattr(settings, "lazy_updates", False)):
        return None

    start, ops.label = len(ops.instructions), f"{param.layer} backward"
    indices = ops.concat([each.indices for each in lookups], 0)
    earlier = ops.constant([0] * highest(count), indices.dtype)  # the last step may have had more rows than this one
    rows = SparseRows(table, earlier[:count])

    def clear(which: Tensor) -> None:
        zeros = ops.zeros(which.size, table.shape[1])
        ops.record(replace(lookups[0], rows=zeros, indices=which, combine="set"))

    clear(earlier)
    ops.assign(rows.indices, indices)
    clear(rows.indices)  # the vector is the user's to write to
    added, at = ops.instructions[start:], ops.instructions.index(writers[0])
    del ops.instructions[start:]
    ops.instructions[at : at + (not takes_norms)] = added
    return rows
