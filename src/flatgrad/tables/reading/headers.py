"""One name for each column from a header of several rows."""

from collections import Counter
from collections.abc import Collection, Sequence

from flatgrad.tables.reading.cells import fold


def joined_names(
    names: Sequence[str], above: Sequence[Sequence[str]], below: Sequence[Sequence[str]], expected: Collection[str]
) -> list[str]:
    """Names that are blank or repeated, completed from the rows `above`, nearest first, and `below`.

    A name that is clear alone stays as it is, unless the longer one is `expected`. A merged cell has its text in its
    first column only, so a group's name reaches to the next one.
    """
    if any(f"{fold(name)} (2)" in expected for name in names):
        return list(names)  # the model knows them by their order
    names, own = list(names), list(names)
    for row in below:  # a blank may be part of a merged cell, where the next row names the parts
        for index in range(1, len(names)):
            if not own[index] and own[index - 1] and row[index] and row[index - 1] and row.count(row[index]) > 1:
                names[index] = own[index] = own[index - 1]
    for row, is_above in (*((row, True) for row in above), *((row, False) for row in below)):
        groups = _filled_to_the_right(row) if is_above else row
        longer = [
            " ".join(filter(None, (group, name) if is_above else (name, group))) if name else cell
            for name, group, cell in zip(names, groups, row, strict=True)
        ]
        times, kinds = Counter(names), Counter(name for name, _ in set(zip(names, longer, strict=True)))
        for index, (name, full) in enumerate(zip(list(names), longer, strict=True)):
            if not name:
                is_better = sum(map(bool, row)) > 1 and f"column {index + 1}" not in expected
            else:
                is_better = (times[name] > 1 and kinds[name] > 1) or (
                    fold(full) in expected and fold(name) not in expected
                )
            if is_better:
                names[index] = full
    return names


def _filled_to_the_right(row: Sequence[str]) -> list[str]:
    filled = [""]
    for cell in row:
        filled.append(cell or filled[-1])
    return filled[1:]
