"""Decides from one pass over a table what each column is, and what the task is."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from flatgrad.data.notices import counted, notify, option, shorten, some_of
from flatgrad.data.task import MOST_NUMBERED_CLASSES, Task
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.tables.reading import dates
from flatgrad.tables.reading.cells import PLAIN_NUMBER, fold, spaced, tidy
from flatgrad.tables.reading.columns import (
    UNKNOWN_CODE,
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    TextColumn,
    Vocabulary,
)
from flatgrad.tables.reading.encoder import VERSION, TableEncoder
from flatgrad.tables.reading.options import Roles
from flatgrad.tables.reading.profiles import IDENTIFIER, MOST_CATEGORIES, ColumnProfile
from flatgrad.tables.reading.table import Table
from flatgrad.tables.reading.text import gram_weights

_MOST_CLASSES = _MOST_ONE_HOT = 1000
_FEW_CATEGORIES, _LEAST_COUNT = 40, 3
_DENSE_BUCKETS, _BUCKETS, _MOST_SLOTS = 512, 1 << 15, 256
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_NARROW, _TOO_NARROW, _TOO_SMALL = 1e-4, 1e-5, 1e-6
"""float32 has seven digits, and a normalizer magnifies by 100,000 at most."""


class InferredSchema(NamedTuple):
    """`class_names` is None for regression. `compact` gives text and many-valued categories as tokens.

    `refusal` says why a single network cannot learn the targets, whose normalizer has its limits.
    """

    encoder: TableEncoder
    class_names: list[str] | None
    compact: TableEncoder
    rows: int
    refusal: DataError | None = None


def infer_schema(table: Table, roles: Roles, task: Task | None = None) -> InferredSchema:
    targets, ignored, categorical, numeric = (
        list(dict.fromkeys(index for name in given for index in table.indices(name)))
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
    free = set(inputs) - {*categorical, *numeric}
    profiles = {
        index: ColumnProfile(table, index, keeps_all_spellings=index in categorical, may_be_dates=index in free)
        for index in (*targets, *inputs)
    }
    for chunk in table.examples(kept=categorical):
        for profile in profiles.values():
            profile.add(chunk)

    # A file's own list of categories settles what numbers leave open.
    categorical += [i for i in table.nominal if i in profiles and i not in numeric and profiles[i].numbers]
    if targets[0] in categorical or targets[0] in numeric:
        task = task or (Task.CLASSIFICATION if targets[0] in categorical else Task.REGRESSION)
    class_names, *_ = (_classes(profiles[index], Task.REGRESSION if len(targets) > 1 else task) for index in targets)
    orders = {order for index in inputs if (order := _shown_order(profiles[index])) is not None}
    day_first = orders.pop() if len(orders) == 1 else None
    chosen = (_column(profiles[i], i in categorical, i in numeric, len(inputs), day_first) for i in inputs)
    if not (columns := [column for column in chosen if column]):
        keeping = f"{option('numeric')} or {option('categorical')}"
        raise DataError(f"{table.title} has no column to learn from. Keep one with {keeping}.")
    styles = ((profile.name, table.styles[index]) for index, profile in profiles.items() if profile.is_numeric)
    marks = {name: style.decimal for name, style in styles if style.is_stated and style.decimal}
    names, by_name = [table.names[index] for index in targets], {profile.name: profile for profile in profiles.values()}
    dense = [_pooled(column, by_name[column.name], _MOST_ONE_HOT, categorical) for column in columns]
    compact = [_pooled(column, by_name[column.name], MOST_CATEGORIES, categorical) for column in columns]
    compact = [_compact(column, by_name[column.name]) for column in compact]
    encoder = TableEncoder(dense, names, table.names, table.has_header, marks, table.given, VERSION)
    tiny = (profiles[i] for i in targets if not class_names and 0 < profiles[i].high - profiles[i].low < _TOO_SMALL)
    refusal = next((profile.refuse_as_target("Give it in a smaller unit.") for profile in tiny), None)
    return InferredSchema(encoder, class_names, replace(encoder, columns=compact), profiles[targets[0]].rows, refusal)


def _column(
    profile: ColumnProfile, categorical: bool, numeric: bool, n_inputs: int, day_first: bool | None
) -> Column | None:
    """The encoding of an input column, or None to leave it out. `day_first` is as the table's other dates show."""
    table, name = profile.table, profile.name
    if _PANDAS_INDEX.fullmatch(name) and not (numeric or categorical):
        notify(f"{table.title}: column {name!r} is the index that pandas saved, so it is left out.")
        return None
    if not (numeric or categorical or profile.is_numeric) and (column := _dates(profile, day_first)):
        return column
    if not (numeric or categorical or profile.is_numeric) and profile.numbers:
        notify(f"{profile.describe_first_text()}, nor are many others, so the column counts as text.")
    is_insisted_on = (numeric or categorical) and profile.present
    if not is_insisted_on and (excuse := _why_useless(profile, n_inputs)):
        reason, remedy = excuse
        notify(f"{table.title}: column {shorten(name)} {reason}, so it is left out. To use it, give {remedy}.")
        return None
    is_code = profile.is_whole and IDENTIFIER.fullmatch(name) and not profile.has_too_many(MOST_CATEGORIES)
    if numeric or (profile.is_numeric and not (categorical or is_code)):
        profile.require_numbers(f"give {option('categorical', [name])} or {option('ignore', [name])}")
        if profile.padded and not numeric:
            notify(
                f"{table.title}: column {shorten(name)} counts as a quantity, though {shorten(profile.padded)} "
                f"looks like a code. If it holds codes, give {option('categorical', [name])}."
            )
        mean = float(profile.total / max(profile.numbers, 1))
        is_flag = bool(profile.is_whole and profile.low >= 0 and profile.high <= 1)
        span = (float(profile.low), float(profile.high)) if profile.numbers else None
        origin, width = float(profile.low) if profile.is_narrow(_NARROW) else 0.0, float(profile.high - profile.low)
        is_small = 0 < width < _NARROW and (origin or abs(profile.high) <= width / _NARROW)
        unit = table.styles[profile.index].unit
        return NumberColumn(name, mean, profile.missing > 0, unit, is_flag, span, origin, width if is_small else 1.0)
    if not categorical and (profile.seldom_repeats or _is_prose(profile)):
        return TextColumn(name, _DENSE_BUCKETS)
    return CategoryColumn(name, _categories(profile, table.missing), profile.missing > 0)


def _pooled(column: Column, profile: ColumnProfile, most: int, categorical: Collection[int]) -> Column:
    """Categories without their rare values, and with the other spellings of the rest."""
    if not isinstance(column, CategoryColumn):
        return column
    values, missing = column.values, profile.table.missing
    if len(values) > _FEW_CATEGORIES and profile.index not in categorical:
        counts = profile.values(missing, fold)
        least = max([_LEAST_COUNT, *sorted(counts.values())[-most - 1 : -most]])
        values = [value for value in values if counts[fold(value)] >= least] or values
    vocabulary, others = Vocabulary(values), set(profile.spellings or ()) - set(column.values)
    spellings = sorted(text for text in others if vocabulary.find(text, missing)[0] != UNKNOWN_CODE)
    return replace(column, values=values, pools_rare=len(values) < len(column.values), spellings=spellings)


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


def _shown_order(profile: ColumnProfile) -> bool | None:
    """Whether the day is first, as far as a column's own dates tell. With points between the numbers, it is."""
    first, second = profile.date_limits
    if not profile.texts or np.isnan(first) or min(first, second) > 12 or max(first, second) > 31:
        return None
    if max(first, second) > 12:
        return bool(first > 12)
    return True if re.match(r"\d\d?\.", profile.texts[0]) and not profile.table.options.date_order else None


def _dates(profile: ColumnProfile, others_day_first: bool | None) -> DateColumn | None:
    table, texts = profile.table, pl.Series(profile.texts, dtype=pl.String)
    day_first, stated = _shown_order(profile), table.options.date_order
    if day_first is None and not np.isnan(profile.date_limits[0]):
        day_first = stated == "dmy" if stated else others_day_first
    if not texts.str.contains(r"\d").any() and not profile.days:
        return None
    read = dates.read_days(texts, day_first is not False)
    days = np.concatenate([profile.days, read])
    if not np.isfinite(days).sum() > 0.9 * len(days) or _only_resemble_dates(profile.texts):
        return None
    if day_first is None and (differ := np.isfinite(read) & (read != dates.read_days(texts, False))).any():
        raise DataError(
            f"{table.title}, column {shorten(profile.name)}: dates such as {shorten(profile.texts[differ.argmax()])} "
            f"could start with the day or the month. Write them as 2024-12-31, or "
            f"{table.remedy('date_order', 'dmy', 'mdy')}."
        )
    if day_first and not stated and _may_start_with_the_year(texts):
        raise DataError(
            f"{table.title}, column {shorten(profile.name)}: dates such as {shorten(profile.texts[0])} could start "
            f"with the year. Write them as 2024-12-31, or if the day is first, {table.remedy('date_order', 'dmy')}."
        )
    days = days[np.isfinite(days)]
    low, high, fill = float(days.min()), float(days.max()), float(np.median(days))
    # A workbook keeps a time alone on its day 0.
    if (low >= 0 and high <= 1) or low // 1 == high // 1 in (-36_526, -36_525):
        return DateColumn(profile.name, ["hour"], day_first, fill, profile.missing > 0)
    varies = {part: np.ptp(dates.calendar(days, part)) > 1e-6 for part in dates.PARTS}
    is_monthly = high - low > 27 and not varies["monthday"]
    # A cycle that the dates go through only once says no more than the day does, and new dates would leave its range.
    varies["month"] &= high - low > dates.DAYS_PER_YEAR
    varies["monthday"] &= high - low > 60
    varies["weekday"] &= not is_monthly
    parts = [part for part in dates.PARTS if part == "day" or varies[part]]
    origin = low // 1 if high - low < _NARROW * abs(high) and varies["hour"] else 0.0
    return DateColumn(profile.name, parts, day_first, fill, profile.missing > 0, (low, high), origin)


def _may_start_with_the_year(texts: pl.Series) -> bool:
    """As in 24-03-09, if the last number varies as a day would, and the first one less."""
    ends = texts.str.extract_groups(r"^(\d\d)[-/.]\d\d?[-/.]([0-2]\d|3[01])\b").struct.unnest()
    return not ends[:, 0].has_nulls() and ends[:, 0].n_unique() < ends[:, 1].n_unique() / 2


def _only_resemble_dates(texts: Sequence[str]) -> bool:
    """Versions such as 1.2.3, and seasons such as 2010-11."""

    def is_season(text: str) -> bool:
        return bool(re.fullmatch(r"\d{4}[-/]\d\d", text)) and (int(text[:4]) + 1) % 100 == int(text[5:])

    return bool(texts) and (all(map(is_season, texts)) or any(re.fullmatch(r"\d\d?\.\d+\.\d", text) for text in texts))


def _why_useless(profile: ColumnProfile, n_inputs: int) -> tuple[str, str] | None:
    """What is wrong with a column, and what would let it be used."""
    name = profile.name
    if not profile.present:
        return "is empty", "it values"
    if not profile.is_numeric:
        is_text = _is_prose(profile) or _has_words(profile, 3)
        is_unique = len(set(profile.texts)) > 0.9 * len(profile.texts) and not is_text
        is_code = profile.seldom_repeats and (is_unique or IDENTIFIER.fullmatch(name))
        return ("looks like an identifier", option("categorical", [name])) if is_code else None
    is_frame_index = profile.table.has_header and name == "column 1" and "column 2" not in profile.table.names
    if profile.is_whole and (is_frame_index or IDENTIFIER.fullmatch(name)) and profile.seldom_repeats:
        return "looks like an identifier", option("numeric", [name])
    if profile.counts_rows and profile.low in (0, 1) and profile.rows >= 10 and n_inputs > 1:
        return "only counts the rows", option("numeric", [name])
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
            if profile.is_narrow(_TOO_NARROW):
                raise profile.refuse_as_target("Subtract its smallest value, and add that to the predictions.")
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
