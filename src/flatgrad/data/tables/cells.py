"""What the text of a cell means: a missing value, a number, a date or the name of a category."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

_SHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
NO_CLASS = ("", "na", "n/a", "<na>", "nan", "null", "\\n", "?", *_SHEET_ERRORS)
"""The spellings of a missing class, in lower case. Classes may well be called "none" or "-"."""
MISSING = (*NO_CLASS, "n.a.", "n.a", "nat", "none", "nil", "missing", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".")

_FULL_WIDTH = {chr(ord(plain) + 0xFEE0): plain for plain in "0123456789+-.,"}
_SPACES = dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
_PLAIN = _FULL_WIDTH | _SPACES | {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
_OTHER_MARK = {".": ",", ",": "."}
_DIGITS = r"[-+(]?[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)?[-)]?"
_UNIT = r"[\p{Sc}%]|[\p{L}°][\p{L}/²³ ]{0,9}"
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?"
_NUMBER_LIKE = re.compile(rf"(?:[-(]?(?:{_CURRENCY}))? ?{_DIGITS}(?: ?[%$€£¥]| [^\W\d]{{1,3}})?")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)",
    rf"\d\d?[- .]+{_MONTH}[- ]\d{{2,4}}",
    rf"{_MONTH} \d\d?,? \d{{4}}",
)
DATE = rf"(?i)^(?:{'|'.join(_DAYS)})(?:[T ,]+\d\d?:.*)?$"


class NumberStyle(NamedTuple):
    """How a column writes numbers: its decimal mark, or None if nothing tells, and a unit typed in its cells."""

    decimal: str | None = "."
    unit: str = ""


class Numbers(NamedTuple):
    """A column as numbers. `values` is NaN where a cell is missing, holds text, or is ambiguous as "1,234" can be."""

    values: np.ndarray
    missing: np.ndarray
    ambiguous: np.ndarray

    @property
    def unreadable(self) -> np.ndarray:
        return np.isnan(self.values) & ~self.missing


def is_missing(cells: pl.Series, spellings: Sequence[str]) -> pl.Series:
    return cells.str.strip_chars().str.to_lowercase().is_in(list(spellings)).fill_null(True)


def looks_like_number(cell: str) -> bool:
    return _NUMBER_LIKE.fullmatch(cell.replace("\N{MINUS SIGN}", "-")) is not None


def read_numbers(cells: pl.Series, style: NumberStyle, missing: Sequence[str]) -> Numbers:
    """Read plain numbers at once, and only the other cells with care."""
    plain = cells.cast(pl.Float64, strict=False).to_numpy(writable=True)
    numbers = Numbers(plain, np.zeros(len(cells), bool), np.zeros(len(cells), bool))
    doubtful = np.isnan(plain)
    if style.decimal != ".":
        doubtful |= cells.str.contains(".", literal=True).fill_null(False).to_numpy()
    if codes := [float(spelling) for spelling in missing if re.fullmatch(r"-?\d+(\.\d+)?", spelling)]:
        numbers.missing[:] = np.isin(plain, codes)
    if doubtful.any():
        text = cells.filter(doubtful)
        numbers.missing[doubtful] |= is_missing(text, missing).to_numpy()
        readings = [_read(text, mark, style.unit) for mark in style.decimal or ".,"]
        numbers.values[doubtful] = np.fmax(readings[0], readings[-1])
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
    if re.fullmatch(_CURRENCY, unit):  # a spreadsheet's accounting format shows zero as "$ -"
        text = text.str.replace(r"^-$", "0")
    text = text.str.replace(r"^\( *(.+?) *\)$", "-$1").str.replace(r"^(.+)-$", "-$1")
    valid = text.str.contains(rf"^[-+]?(?:{whole})(?:{point}[0-9]*)?(?:[eE][-+]?[0-9]+)?$|^[-+]?(?i:inf|infinity)$")
    value = text.str.replace_all(thousands, "").str.replace(point, ".").cast(pl.Float64, strict=False)
    if unit == "%":
        value = pl.when(pl.first().str.contains("%")).then(value / 100).otherwise(value)
    return cells.to_frame().select(pl.when(valid).then(value)).to_series().to_numpy()


def number_styles(
    columns: Sequence[pl.Series], missing: Sequence[str], decimal: str | None, *, semicolons: bool
) -> list[NumberStyle]:
    """Each column's style. Its own cells tell its decimal mark, or else those of the other columns do."""
    units = [_unit_of(cells, missing) for cells in columns]
    if decimal:
        return [NumberStyle(decimal, unit) for unit in units]
    with_commas = [bool(cells.str.contains(r"\d,\d").any()) for cells in columns]
    if not (semicolons or any(with_commas)):
        return [NumberStyle(".", unit) for unit in units]
    own = [_decimal_of(cells, unit) for cells, unit in zip(columns, units, strict=True)]
    shared = next((mark for mark, _ in Counter(filter(None, own)).most_common(1)), None)
    usual = [None if semicolons or commas else "." for commas in with_commas]
    return [NumberStyle(mark or shared or last, unit) for mark, last, unit in zip(own, usual, units, strict=True)]


def _decimal_of(cells: pl.Series, unit: str) -> str | None:
    with_point, with_comma = (int((~np.isnan(_read(cells, mark, unit))).sum()) for mark in ".,")
    return "." if with_point > with_comma else "," if with_comma > with_point else None


def _unit_of(cells: pl.Series, missing: Sequence[str]) -> str:
    """The currency sign or unit that most of the cells carry."""
    if cells.cast(pl.Float64, strict=False).null_count() == cells.null_count():
        return ""
    text = cells.filter(~is_missing(cells, missing)).str.replace_many(_PLAIN).str.strip_chars()
    in_front = text.str.extract(rf"^[-(]?({_CURRENCY}|\p{{Sc}}) *(?:{_DIGITS}|-)$")
    units = in_front.fill_null(text.str.extract(rf"^{_DIGITS}({_UNIT})$"))
    unit, count = next(iter(Counter(units.drop_nulls()).most_common(1)), ("", 0))
    return unit if count > len(text) / 2 else ""


def tidy(text: str) -> str:
    """One spelling for text that looks the same, and for one number: "2.0" is "2"."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if re.fullmatch(r"-?\d+\.\d+|-?[\d.]*\d[eE][-+]\d\d?|-?\d+,00?", text) and text.count(".") <= 1:
        number = float(text.replace(",", "."))
        if number.is_integer() and abs(number) < 2**53:
            return str(int(number))
    return text


def fold(text: str) -> str:
    """The same for names that differ only in case, character width or a full stop or NUL padding at the end."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold().rstrip(".\0")


class Names:
    """Finds a name in a list: as it is spelled, or else as the only one that `fold` makes equal to it."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = {tidy(name): index for index, name in enumerate(names)}
        counts = Counter(map(fold, self._exact))
        self._folded = {fold(name): index for name, index in self._exact.items() if counts[fold(name)] == 1}

    def find(self, name: str) -> int | None:
        return self._exact.get(tidy(name), self._folded.get(fold(name)))
