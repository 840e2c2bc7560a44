"""Runs the calls of a product on those rows of a gradient that are not all zeros."""

from llvmlite import ir

from flatgrad.backends.cpu.emitter import BIT, WORD, Emitter, IrValue, Pointer
from flatgrad.backends.cpu.kernels.runtime import run_task


def without_zero_rows(e: Emitter) -> None:
    """Arguments: rows, their width, how many values to clear in the other operand for a row of zeros; the gradient, the
    other operand; the offsets of their rows, and two tables to fill with those that stay; a count of places, the
    places in the task that get the number of rows that stay, and the task.
    """
    rows, width, cleared = e.words(3)
    gradient, other = e.arrays(2)
    *tables, kept, kept_other = e.arrays(4, WORD)
    (patches,) = e.words(1)
    count = e.variable(0)
    for row in e.range(rows):
        own, theirs = (table[row] for table in tables)
        kept[count.value], kept_other[count.value] = own, theirs
        for is_kept in e.cases(_has_values(e, gradient + own, width)):
            if is_kept:
                count.value += 1
                continue
            for start, lanes in e.vectors(cleared):
                (other + theirs + start).store(e.zeros, lanes)
    task = e.args + patches
    for i in e.range(patches):
        task[e.args[i]] = count.value.at_least(1)  # no kernel takes a size of 0, and the last row is listed anyway
    run_task(e, task)


def _has_values(e: Emitter, row: Pointer, width: IrValue) -> IrValue:
    """Nearly always, the first vector tells."""

    def is_set(vector: IrValue) -> IrValue:
        return vector.differs(0).cast("bitcast", ir.IntType(e.lanes)).differs(0)

    found, start = e.variable(e.constant(0, BIT)), e.variable(0)
    with e.repeat(lambda: ~found.value & (start.value + e.lanes <= width)):
        found.value = is_set((row + start.value).load())
        start.value += e.lanes
    with e.when(~found.value & (start.value < width)):
        found.value = is_set((row + start.value).load(width - start.value))
    return found.value
