"""Decides from one pass over a table what each column is, and what the task is."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from flatgrad.data.notices import counted, notify, shorten, some_of
from flatgrad.data.task import MOST_NUMBERED_CLASSES, Task
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.tables.reading import dates
from flatgrad.tables.reading.cells import PLAIN_NUMBER, fold, spaced, tidy
from flatgrad.tables.reading.columns import Column, DateColumn, TextColumn
from flatgrad.tables.reading.encoder import CategoryColumn, NumberColumn, TableEncoder
from flatgrad.tables.reading.options import Roles
from flatgrad.tables.reading.profiles import ColumnProfile
from flatgrad.tables.reading.table import Table
from flatgrad.tables.reading.text import gram_weights

_MOST_CLASSES = _MOST_ONE_HOT = 1000
_FEW_CATEGORIES, _LEAST_COUNT = 40, 3
_DENSE_BUCKETS, _BUCKETS, _MOST_SLOTS = 512, 1 << 15, 256
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|index|idx|key|row|no\.?|nr\.?|#|unnamed: \d+)|.*[a-z]I[Dd]")


class InferredSchema(NamedTuple):
    """`class_names` is None for regression. `compact` gives text and many-valued categories as tokens."""

    encoder: TableEncoder
    class_names: list[str] | None
    compact: TableEncoder
    rows: int


def infer_schema(table: Table, roles: Roles, task: Task | None = None) -> InferredSchema:
    targets, ignored, categorical, numeric = (
        list(dict.fromkeys(map(table.index, given)))
        for given in (roles.targets, roles.ignore, roles.categorical, roles.numeric)
    )
    if not targets:
        raise ConfigurationError(
            f"Say which column to predict, as in --target {table.names[-1]!r}. "
            f"The columns of {table.title} are {some_of(table.names, 30)}."
        )
    if len(targets) > 1 and task == Task.CLASSIFICATION:
        raise ConfigurationError("Classification takes one --target. Train a model for each, or use regression.")
    inputs = [index for index in range(len(table.names)) if index not in targets and index not in ignored]
    profiles = {index: ColumnProfile(table, index, index in categorical) for index in (*targets, *inputs)}
    for chunk in table.chunks():
        for profile in profiles.values():
            profile.add(chunk)
    _point_out_totals(table, list(profiles.values()))

    # A file's own list of categories settles what numbers leave open.
    categorical += [i for i in table.nominal if i in profiles and i not in numeric and profiles[i].numbers]
    if targets[0] in categorical or targets[0] in numeric:
        task = task or (Task.CLASSIFICATION if targets[0] in categorical else Task.REGRESSION)
    class_names, *_ = (_classes(profiles[index], Task.REGRESSION if len(targets) > 1 else task) for index in targets)
    chosen = (_column(profiles[index], index in categorical, index in numeric, len(inputs)) for index in inputs)
    if not (columns := [column for column in chosen if column]):
        raise DataError(f"{table.title} has no column to learn from. Keep one with --numeric or --categorical.")
    styles = ((profile.name, table.styles[index]) for index, profile in profiles.items() if profile.is_numeric)
    marks = {name: style.decimal for name, style in styles if style.is_stated and style.decimal}
    encoder = TableEncoder(columns, [table.names[index] for index in targets], table.names, table.has_header, marks)
    by_name = {profile.name: profile for profile in profiles.values()}
    compact = [_compact(column, by_name[column.name]) for column in columns]
    return InferredSchema(encoder, class_names, replace(encoder, columns=compact), profiles[targets[0]].rows)


def _point_out_totals(table: Table, profiles: Sequence[ColumnProfile]) -> None:
    for profile in profiles:
        if 0 < profile.totals < profile.rows / 3:
            place = table.place(profile.first_total, profile.index)
            notify(f"{place}: this looks like a subtotal, but counts as an example. If it is one, remove such rows.")
    candidates = [profile for profile in profiles if profile.is_numeric and np.isfinite(profile.last)]
    if (sums := [profile.name for profile in candidates if profile.ends_on_sum]) and len(sums) >= len(candidates) / 3:
        notify(
            f"{table.title}: the last row holds the sum of the others in {some_of(sums)}, but counts as an example. "
            "If it is a total, remove it."
        )


def _column(profile: ColumnProfile, categorical: bool, numeric: bool, n_inputs: int) -> Column | None:
    """The encoding of an input column, or None to leave it out."""
    table, name = profile.table, profile.name
    if not (numeric or categorical or profile.is_numeric) and (column := _dates(profile)):
        return column
    if not (numeric or categorical or profile.is_numeric) and profile.numbers:
        notify(f"{profile.describe_first_text()}, nor are many others, so the column counts as text.")
    is_insisted_on = (numeric or categorical) and profile.present
    if not is_insisted_on and (excuse := _why_useless(profile, n_inputs)):
        reason, remedy = excuse
        notify(f"{table.title}: column {shorten(name)} {reason}, so it is left out. To use it, give {remedy}.")
        return None
    is_code = profile.is_whole and _IDENTIFIER.fullmatch(name) and not profile.has_too_many(_MOST_ONE_HOT * 5)
    if numeric or (profile.is_numeric and not (categorical or is_code)):
        profile.require_numbers(f"give --categorical {name!r} or --ignore {name!r}")
        if profile.padded and not numeric:
            notify(
                f"{table.title}: column {shorten(name)} counts as a quantity, though {shorten(profile.padded)} "
                f"looks like a code. If it holds codes, give --categorical {name!r}."
            )
        profile.point_out_narrow_range()
        mean = float(profile.total / max(profile.numbers, 1))
        is_flag = bool(profile.is_whole and profile.low >= 0 and profile.high <= 1)
        span = (float(profile.low), float(profile.high)) if profile.numbers else None
        return NumberColumn(name, mean, profile.missing > 0, table.styles[profile.index].unit, is_flag, span)
    if not categorical and (profile.seldom_repeats or _is_prose(profile)):
        return TextColumn(name, _DENSE_BUCKETS)
    values = common = _categories(profile, table.missing)
    if len(values) > _FEW_CATEGORIES and not categorical:
        counts = profile.values(table.missing, fold)
        least = max([_LEAST_COUNT, *sorted(counts.values())[-_MOST_ONE_HOT - 1 : -_MOST_ONE_HOT]])
        common = [value for value in values if counts[fold(value)] >= least] or values
    return CategoryColumn(name, common, profile.missing > 0, pools_rare=len(common) < len(values))


def _compact(column: Column, profile: ColumnProfile) -> Column:
    if isinstance(column, TextColumn):
        weights = gram_weights(profile.texts or [""], _BUCKETS)
        slots = int(np.clip(np.percentile(np.diff(weights.indptr), 90) + 7, 8, _MOST_SLOTS)) // 8 * 8
        return TextColumn(column.name, min(1 << (len(set(weights.indices)) // 2).bit_length(), _BUCKETS), slots)
    is_many = isinstance(column, CategoryColumn) and len(column.values) > _FEW_CATEGORIES
    return replace(column, as_index=True) if is_many else column


def _is_prose(profile: ColumnProfile) -> bool:
    """Many different cells of several words, whose words say more than their identity."""
    is_varied = profile.spellings is None or len(profile.spellings) > max(profile.present / 10, _FEW_CATEGORIES)
    return is_varied and _has_words(profile, 2)


def _has_words(profile: ColumnProfile, count: int) -> bool:
    return 2 * sum(len(text.split()) >= count for text in profile.texts) > len(profile.texts)


def _dates(profile: ColumnProfile) -> DateColumn | None:
    first, second = profile.date_limits
    is_dotted = any(re.match(r"\d\d?\.", text) for text in profile.texts[:1])
    day_first = None if np.isnan(first) else bool(first > 12 or (is_dotted and not second > 12))
    days = dates.read_days(profile.texts, day_first)
    if not np.isfinite(days).sum() > 0.9 * len(days):
        return None
    if max(first, second) <= 12 and not is_dotted:
        notify(
            f"{profile.table.title}, column {shorten(profile.name)}: dates such as {shorten(profile.texts[0])} could "
            "start with the day or the month, and are read as month first. If that is wrong, write them as 2024-12-31."
        )
    days = days[np.isfinite(days)]
    is_time = days.min() >= 0 and days.max() <= 1
    parts = (
        ["hour"]
        if is_time
        else [part for part in dates.PARTS if part == "day" or np.ptp(dates.calendar(days, part)) > 1e-6]
    )
    return DateColumn(profile.name, parts, day_first, float(np.median(days)), profile.missing > 0)


def _why_useless(profile: ColumnProfile, n_inputs: int) -> tuple[str, str] | None:
    """What is wrong with a column, and what would let it be used."""
    name = profile.name
    if not profile.present:
        return "is empty", "it values"
    if not profile.is_numeric:
        is_text = _is_prose(profile) or _has_words(profile, 3)
        is_unique = len(set(profile.texts)) > 0.9 * len(profile.texts) and not is_text
        is_code = profile.seldom_repeats and (is_unique or _IDENTIFIER.fullmatch(name))
        return ("looks like an identifier", f"--categorical {name!r}") if is_code else None
    is_frame_index = profile.table.has_header and name == "column 1" and "column 2" not in profile.table.names
    if profile.is_whole and (is_frame_index or _IDENTIFIER.fullmatch(name)) and profile.seldom_repeats:
        return "looks like an identifier", f"--numeric {name!r}"
    if profile.counts_rows and profile.low in (0, 1) and profile.rows >= 10 and n_inputs > 1:
        return "only counts the rows", f"--numeric {name!r}"
    return None


def _categories(profile: ColumnProfile, missing: Sequence[str]) -> list[str]:
    """The column's values in order. A rare spelling of a common value, such as "PARIS", is taken for that value."""
    families: dict[str, list[tuple[str, int]]] = defaultdict(list)
    values, where = [], f"{profile.table.title}, column {shorten(profile.name)}"
    are_codes = _holds_codes(profile.values(missing, spaced), where)
    counts = profile.values(missing, spaced if are_codes else tidy)
    for value, count in sorted(counts.items(), key=lambda entry: (-entry[1], entry[0])):
        families[value if are_codes and PLAIN_NUMBER.fullmatch(value) else fold(value)].append((value, count))
    for (usual, usual_count), *variants in families.values():
        others = [value for value, _ in variants]
        # Case alone tells short codes apart, as with the letters "a" and "A" or the genotypes "Aa" and "aa".
        if others and len(usual) <= 2 and variants[0][1] > usual_count / 4:
            notify(f"{where}: {some_of([usual, *others])} count as different values.")
            values += others
        elif others:
            notify(f"{where}: {some_of(others)} is taken for {shorten(usual)}.")
        values.append(usual)
    are_numbers = all(PLAIN_NUMBER.fullmatch(value) for value in values)
    return sorted(values, key=lambda value: (float(value) if are_numbers else 0, fold(value), value))


def _holds_codes(spellings: Collection[str], where: str) -> bool:
    """Whether zeros tell values apart, as in the diagnoses 008.0, 250.0 and 250.00. If not, says what is merged."""
    if any(re.fullmatch(r"0\d+\.\d+|[A-Z]\d+\.\d*0", text) for text in spellings):
        return True
    alike = defaultdict(list)
    for text in sorted(spellings):
        alike[tidy(text)].append(text)
    if merged := [texts for texts in alike.values() if len(texts) > 1]:
        others = f" Likewise for {counted(len(merged) - 1, 'more value')}." if merged[1:] else ""
        notify(f"{where}: {some_of(merged[0])} count as one value. If they are codes, put a letter in front.{others}")
    return False


def _classes(profile: ColumnProfile, task: Task | None) -> list[str] | None:
    """A target column's classes, or None if it is a quantity."""
    table, column = profile.table, f"column {shorten(profile.name)}"
    if not profile.present:
        raise DataError(f"{table.title}: the target, {column}, is empty. Choose another --target.")
    missing = table.missing if profile.is_numeric else table.no_class
    if task == Task.REGRESSION or (task is None and profile.is_numeric):
        profile.require_numbers("give --task classification")
        is_few = not profile.seldom_repeats and len(profile.values(missing)) <= MOST_NUMBERED_CLASSES
        if task or not (profile.is_whole and is_few):
            profile.point_out_narrow_range()
            return None
    elif profile.has_too_many(_MOST_CLASSES) or (task is None and profile.seldom_repeats):
        first = f"{profile.describe_first_text()}. " if profile.first_text else f"{table.title}: "
        raise DataError(
            f"{first}The target, {column}, has too many different values to be classes. "
            f"Choose another --target, or insist with --categorical {profile.name!r}."
        )
    elif profile.numbers and profile.first_text and task is None:
        notify(f"{profile.describe_first_text()}, nor are many others, so the target's values are classes.")
    if len(classes := _categories(profile, missing)) < 2:
        raise DataError(f"{table.title}: the target, {column}, is always {classes[0]!r}, so there is nothing to learn.")
    return classes
