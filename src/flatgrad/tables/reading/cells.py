"""What a cell means: a missing value, a number or the name of a category."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import polars as pl

_SHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
NO_CLASS = ("", "na", "n/a", "<na>", "nan", "null", "\\n", "?", *_SHEET_ERRORS)
"""The spellings of a missing class, in lower case. Classes may well be called "none" or "-"."""
_DASHES = ("-", "--", "\N{EN DASH}", "\N{EM DASH}")
MISSING_IN_VERSION_1 = (*NO_CLASS, "n.a.", "n.a", "nat", "none", "nil", "missing", *_DASHES, ".")
NEWER_SHEET_ERRORS = ("#SPILL!", "#CALC!", "#FIELD!", "#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#GETTING_DATA")
_OFFICIAL_MARKS = (":", "..", "...", "\N{HORIZONTAL ELLIPSIS}", "[c]", "[x]", "[z]", "[u]", "[w]", "(d)", "(x)", "(na)")
MISSING = (*MISSING_IN_VERSION_1, *_OFFICIAL_MARKS, *map(str.lower, NEWER_SHEET_ERRORS))

LARGEST = float(np.finfo(np.float32).max)
MIXED = pl.Struct({"text of the cell": pl.String, "number in the cell": pl.Float64})
"""The type of a column, as in a workbook, of which some cells are typed as numbers. These have both fields."""

_FULL_WIDTH = {chr(ord(plain) + 0xFEE0): plain for plain in "0123456789+-.,"}
_SPACES = dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
_PLAIN = _FULL_WIDTH | _SPACES | {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
_OTHER_MARK = {".": ",", ",": "."}
_DIGITS = r"[-+(]?[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)?[-)]?"
_UNIT = r"[\p{Sc}%]|[\p{L}°][\p{L}/²³ ]{0,9}"
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?"
_MULTIPLES = {"k": 1e3, "m": 1e6, "mn": 1e6, "b": 1e9, "bn": 1e9}
_MULTIPLE = rf" ?((?i:{'|'.join(_MULTIPLES)}))"
_NUMBER_LIKE = re.compile(
    rf"(?:[-(]?(?:{_CURRENCY}))? ?{_DIGITS}(?: ?[%$€£¥]| [^\W\d]{{1,3}})?|-?(?:{_CURRENCY}) ?{_DIGITS}{_MULTIPLE}"
)
ABBREVIATED = re.compile(_DIGITS + _MULTIPLE)
"""Such as 5K or 3M. Only after a currency sign are these thousands and millions for certain."""
PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?")
TRUTH = dict.fromkeys(("1", "true", "t", "yes", "y"), 1) | dict.fromkeys(("0", "false", "f", "no", "n"), 0)
"""The spellings of yes and no, folded."""


class NumberStyle(NamedTuple):
    """How a column writes numbers.

    Attributes:
        decimal: Its decimal mark, or None if nothing tells.
        unit: One that is typed in its cells.
        is_stated: Whether the cells or the user told the mark where there was doubt, so that it holds for new data.
    """

    decimal: str | None = "."
    unit: str = ""
    is_stated: bool = False


class Numbers(NamedTuple):
    """A column as numbers. `values` is NaN where a cell is missing, holds text, or is ambiguous as "1,234" can be."""

    values: np.ndarray
    missing: np.ndarray
    ambiguous: np.ndarray

    @property
    def unreadable(self) -> np.ndarray:
        return np.isnan(self.values) & ~self.missing


def mixed(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """A column of text, or a `MIXED` one if any of `numbers` is not null."""
    if numbers.null_count() == len(numbers):
        return text
    return pl.DataFrame(dict(zip(MIXED.to_schema(), (text, numbers), strict=True))).to_struct("cells")


def as_text(cells: pl.Series) -> pl.Series:
    return cells.struct[0] if cells.dtype == MIXED else cells.cast(pl.String)


def typed_in(cells: pl.Series) -> pl.Series:
    """The cells as someone wrote them. A typed number has no marks, so it says no more than "0" does."""
    if cells.dtype == MIXED:
        return cells.struct[0].set(cells.struct[1].is_not_null(), "0")
    return cells if cells.dtype == pl.String else pl.Series(dtype=pl.String)


def missing_codes(spellings: Sequence[str]) -> list[float]:
    """The numbers among the spellings of a missing value, such as -999."""
    return [float(spelling) for spelling in spellings if PLAIN_NUMBER.fullmatch(spelling)]


def is_missing(cells: pl.Series, spellings: Sequence[str]) -> pl.Series:
    return cells.str.strip_chars().str.to_lowercase().is_in(list(spellings)).fill_null(True)


def looks_like_number(cell: str) -> bool:
    return _NUMBER_LIKE.fullmatch(cell.replace("\N{MINUS SIGN}", "-")) is not None


def read_numbers(cells: pl.Series, style: NumberStyle, missing: Sequence[str]) -> Numbers:
    """Take typed numbers as they are, read plain ones at once, and only the other cells with care."""
    is_typed = cells.dtype.is_numeric()
    typed = cells if is_typed else cells.struct[1] if cells.dtype == MIXED else None
    cells = cells if is_typed else as_text(cells)
    plain = cells.cast(pl.Float64, strict=False).to_numpy(writable=True)
    numbers = Numbers(plain, np.isnan(plain) & is_typed, np.zeros(len(cells), bool))
    doubtful = np.isnan(plain) & (not is_typed)
    if style.decimal != "." and not is_typed:
        has_point = cells.str.contains(".", literal=True).fill_null(False)
        doubtful |= (has_point if typed is None else has_point & typed.is_null()).to_numpy()
    if codes := missing_codes(missing):
        numbers.missing[:] |= np.isin(plain, codes)
    if doubtful.any():
        text = cells.filter(doubtful)
        numbers.missing[doubtful] |= is_missing(text, missing).to_numpy()
        readings = [_read(text, mark, style.unit) for mark in style.decimal or ".,"]
        numbers.values[doubtful] = np.fmax(readings[0], readings[-1])
        numbers.missing[doubtful] |= np.isin(numbers.values[doubtful], codes)
        numbers.ambiguous[doubtful] = (readings[0] < readings[-1]) | (readings[0] > readings[-1])
    numbers.ambiguous[numbers.missing] = False
    numbers.values[numbers.missing | numbers.ambiguous] = np.nan
    return numbers


def _read(cells: pl.Series, decimal: str, unit: str) -> np.ndarray:
    """The numbers that `cells` hold if `decimal` is their decimal mark, and NaN for other text."""
    point, thousands = re.escape(decimal), f"[{_OTHER_MARK[decimal]} ']"
    lakhs = rf"[1-9][0-9]?(?:{thousands}[0-9]{{2}})+{thousands}[0-9]{{3}}"
    whole = rf"[0-9]*|[1-9][0-9]{{0,2}}(?:{thousands}[0-9]{{3}})+" + f"|{lakhs}" * (decimal == ".")
    text = pl.first().str.replace_many(_PLAIN).str.replace(unit, "", literal=True).str.strip_chars()
    factor = pl.lit(1.0)
    if re.fullmatch(_CURRENCY, unit):
        factor = text.str.extract(_MULTIPLE + "$").str.to_lowercase().replace_strict(_MULTIPLES, default=1.0)
        # A spreadsheet's accounting format shows zero as "$ -".
        text = text.str.replace(r"^-$", "0").str.replace(_MULTIPLE + "$", "")
    text = text.str.replace(r"^\( *(.+?) *\)$", "-$1").str.replace(r"^(.+)-$", "-$1")
    valid = text.str.contains(rf"^[-+]?(?:{whole})(?:{point}[0-9]*)?(?:[eE][-+]?[0-9]+)?$|^[-+]?(?i:inf|infinity)$")
    value = text.str.replace_all(thousands, "").str.replace(point, ".").cast(pl.Float64, strict=False) * factor
    if unit == "%":
        value = pl.when(pl.first().str.contains("%")).then(value / 100).otherwise(value)
    return cells.to_frame().select(pl.when(valid).then(value)).to_series().to_numpy()


def number_styles(
    columns: Sequence[pl.Series],
    missing: Sequence[str],
    decimal: str | None,
    trained: Sequence[NumberStyle | None],
    *,
    semicolons: bool,
) -> list[NumberStyle]:
    """Each column's style. Its own cells tell its decimal mark, or else the other columns, or else the training table.

    Args:
        trained: For each column that a model takes as numbers, the style that it had in training.
    """
    former = [style or NumberStyle(None) for style in trained]
    units = [_unit_of(cells, missing, style.unit) for cells, style in zip(columns, former, strict=True)]
    if decimal:
        return [NumberStyle(decimal, unit, is_stated=True) for unit in units]
    with_commas = [bool(cells.str.contains(r"\d,\d").any()) for cells in columns]
    if not (semicolons or any(with_commas) or any(style.decimal == "," for style in former)):
        return [NumberStyle(".", unit) for unit in units]
    own = [_decimal_of(cells, unit) for cells, unit in zip(columns, units, strict=True)]
    votes = Counter(mark for mark, style in zip(own, trained, strict=True) if mark and (style or not any(trained)))
    shared = next((mark for mark, _ in votes.most_common(1)), None)
    stated = [mark or shared or style.decimal for mark, style in zip(own, former, strict=True)]
    return [
        NumberStyle(mark or (None if semicolons or commas else "."), unit, is_stated=bool(mark))
        for mark, commas, unit in zip(stated, with_commas, units, strict=True)
    ]


def _decimal_of(cells: pl.Series, unit: str) -> str | None:
    with_point, with_comma = (int((~np.isnan(_read(cells, mark, unit))).sum()) for mark in ".,")
    return "." if with_point > with_comma else "," if with_comma > with_point else None


def _unit_of(cells: pl.Series, missing: Sequence[str], trained: str) -> str:
    """The currency sign or unit that most of the cells carry. For the `trained` one, a single cell is enough."""
    if cells.cast(pl.Float64, strict=False).null_count() == cells.null_count():
        return ""
    text = cells.filter(~is_missing(cells, missing)).str.replace_many(_PLAIN).str.strip_chars()
    in_front = text.str.extract(rf"^[-(]?({_CURRENCY}|\p{{Sc}}) *(?:{_DIGITS}(?:{_MULTIPLE})?|-)$")
    units = in_front.fill_null(text.str.extract(rf"^{_DIGITS}({_UNIT})$"))
    unit, count = next(iter(Counter(units.drop_nulls()).most_common(1)), ("", 0))
    return unit if count > len(text) / 2 or unit == trained else ""


def spaced(text: str) -> str:
    """One spelling for text that looks the same."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def tidy(text: str) -> str:
    """One spelling for text that looks the same, and for one number: "2.0" is "2"."""
    text = spaced(text)
    if re.fullmatch(r"-?\d+\.\d+|-?[\d.]*\d[eE][-+]\d\d?|-?\d+,00?", text) and text.count(".") <= 1:
        number = float(text.replace(",", "."))
        if number.is_integer() and abs(number) < 2**53:
            return str(int(number))
    return text


def fold(text: str) -> str:
    """The same for names that differ only in case, character width or a full stop or NUL padding at the end."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold().rstrip(".\0")


class NameMatcher:
    """Finds a name in a list: as it is spelled, or else as the only one that `tidy` or `fold` makes equal to it."""

    def __init__(self, names: Iterable[str]) -> None:
        listed = list(names)
        self._tables = [(key, _unique_by(key, listed)) for key in (spaced, tidy, fold)]

    def find(self, name: str) -> int | None:
        return next((index for key, table in self._tables if (index := table.get(key(name))) is not None), None)


class Synonyms:
    """Finds a category that other programs write in another way: True as 1 or yes, and the code 007 as 7."""

    def __init__(self, values: Sequence[str]) -> None:
        self._key = _truth if all(fold(value) in TRUTH for value in values) else _quantity
        self._table = _unique_by(self._key, values)

    def find(self, text: str) -> int | None:
        return self._table.get(self._key(text))


def _truth(text: str) -> int | None:
    return TRUTH.get(fold(text))


def _quantity(text: str) -> Decimal | None:
    return Decimal(text) if PLAIN_NUMBER.fullmatch(text.strip()) else None


def _unique_by(key: Callable[[str], Hashable], names: Sequence[str]) -> dict[Hashable, int]:
    """The index of each name by its key, unless that is None or shared."""
    counts = Counter(keys := list(map(key, names)))
    return {found: index for index, found in enumerate(keys) if found is not None and counts[found] == 1}
