"""Dates and times of day as numbers. A time zone is passed over: the local clock is what people act by."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import TypeVar

import numpy as np
import polars as pl

V = TypeVar("V")

_START, _DAY = datetime(2000, 1, 1), timedelta(days=1)
UNIX_DAYS = (_START - datetime(1970, 1, 1)).days
"""Days count from 2000, so that float32 tells minutes apart."""

DAYS_PER_YEAR = 365.2425
PARTS = ("day", "weekday", "month", "hour", "monthday")

_ISO = re.compile(r"^\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?)?$")
_ISO_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f")
_BEFORE_YEAR = r"^((?:\d\d?|[a-z]+)-\w+-)"
_FIRST_MONTHS = {"(?:q1|h1|s1)": "01", "q2": "04", "(?:q3|h2|s2)": "07", "q4": "10"}
_RESPELLINGS = (
    (r"\s+", " "),
    (r"(:\d\d(?:[.,]\d+)?) ?([ap]m)? ?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?)?$", r"\1\2"),
    (r"^(\d\d?:)", r"2000-1-1 \1"),
    (r"^([^:]+)$", r"\1 0:00"),
    (r"(?:(\d)t|[ ,]+)(\d\d?:\d\d)", r"\1@\2"),
    (r"[-/., ]+", "-"),
    (r"(@\d+:\d\d)([ap]m)?$", r"\1:00\2"),
    (r"(@\d+:\d\d:\d\d)(?:-(\d{1,5})\d*)?", r"\1.\g<2>0"),
    (r"(@(?:1[3-9]|2[0-3]):.*)pm$|(@00?:.*)am$", r"\1\2"),  # such an hour is on the 24-hour clock
    (r"@00?(:.*pm)$", r"@12\1"),
    (r"@24:00:00\.0+$", "@23:59:60.0"),
    (r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]+", r"\1"),
    (_BEFORE_YEAR + r"(\d)@", r"\g<1>0\2@"),
    (_BEFORE_YEAR + r"(69|[7-9]\d)@", r"\g<1>19\2@"),
    (_BEFORE_YEAR + r"(\d\d)@", r"\g<1>20\2@"),
    # A period counts by its first day.
    (r"^([qhsw]\d\d?|[a-z]{3}|\d\d)-(\d{4})@", r"\2-\1@"),
    (r"^(\d{4})-?m(\d\d)@", r"\1-\2@"),
    *((rf"^(\d{{4}})-?{period}@", rf"\1-{month}@") for period, month in _FIRST_MONTHS.items()),
    (r"^((?:1[6-9]|2[01])\d\d)-?(w\d\d)@|^((?:1[6-9]|2[01])\d\d)-(\d\d|[a-z]{3})@", r"\1\3-\2\4-1@"),
)
"""They bring text in lower case to a form such as 9-mar-2024@6:00:00.0pm, so that a few formats cover all."""


def _formats(day_first: bool, clock: str) -> list[str]:
    days = ("%d-%m-%Y" if day_first else "%m-%d-%Y", "%d-%b-%Y", "%b-%d-%Y", "%Y-%m-%d", "%Y-%b-%d", "%G-w%V-%u")
    return [f"{day}@{clock}" for day in days]


def read_days(cells: pl.Series, day_first: bool | None) -> np.ndarray:
    """Days since the start of 2000, or for a time alone a share of a day. NaN for other cells.

    With None, the order is that in which more of them are dates. On a tie, those that it would change are NaN.
    """
    if cells.dtype == pl.Time:
        return cells.cast(pl.Int64).to_numpy() / 86_400e9
    if cells.dtype.is_temporal():
        return (cells.cast(pl.Datetime("us")).dt.epoch("us") - UNIX_DAYS * 86_400_000_000).to_numpy() / 86_400e6
    distinct = cells.drop_nulls().unique()
    is_iso = distinct.str.contains(_ISO.pattern).to_numpy()
    days = np.full(len(distinct), np.nan)
    days[is_iso] = _parsed(distinct.filter(is_iso), list(_ISO_FORMATS))
    if (others := np.isnan(days) & distinct.str.contains(r"^.{0,60}$").to_numpy()).any():
        days[others] = _in_any_spelling(distinct.filter(others), day_first)
    return cells.replace_strict(distinct, days, default=np.nan, return_dtype=pl.Float64).to_numpy(writable=True)


def _in_any_spelling(texts: pl.Series, day_first: bool | None) -> np.ndarray:
    respelled = pl.first().str.strip_chars().str.to_lowercase()
    for pattern, replacement in _RESPELLINGS:
        respelled = respelled.str.replace_all(pattern, re.sub(r"\\(?:g<(\d)>|(\d))", r"${\1\2}", replacement))
    texts = texts.to_frame().select(respelled).to_series()
    readings = [
        _parsed(texts, _formats(order, "%H:%M:%S%.f") + _formats(order, "%I:%M:%S%.f%p"))
        for order in ((False, True) if day_first is None else (day_first,))
    ]
    readings.sort(key=lambda days: np.isfinite(days).sum())
    worse, better = readings[0], readings[-1]
    return better if np.isfinite(better).sum() > np.isfinite(worse).sum() else np.where(better == worse, better, np.nan)


def _parsed(texts: pl.Series, formats: list[str]) -> np.ndarray:
    """By the first of the formats that fits."""
    days = np.full(len(texts), np.nan)
    for form in formats:
        if (left := np.isnan(days)).any():
            days[left] = read_days(texts.filter(left).str.to_datetime(form, strict=False, time_unit="us"), None)
    return days


def day_of(cell: object, day_first: bool | None) -> float:
    """What `read_days` gives for one cell, by the standard library, which needs no threads. NaN if that cannot tell."""
    if isinstance(cell, datetime):
        return (cell - _START) / _DAY
    if isinstance(cell, date):
        return day_of(datetime.combine(cell, time()), None)
    if isinstance(cell, time):
        return day_of(datetime.combine(_START, cell), None)
    if not isinstance(cell, str) or not cell.isascii() or len(cell) > 60:
        return np.nan
    if _ISO.match(cell):
        with suppress(ValueError):
            return day_of(datetime.fromisoformat(cell), None)
    if day_first is None:
        readings = {days for order in (True, False) if not np.isnan(days := day_of(cell, order))}
        return readings.pop() if len(readings) == 1 else np.nan
    cell = cell.strip().lower()
    for pattern, replacement in _RESPELLINGS:
        cell = re.sub(pattern, replacement, cell)
    for form in _formats(day_first, "%I:%M:%S.%f%p" if cell.endswith("m") else "%H:%M:%S.%f"):
        with suppress(ValueError):
            return day_of(datetime.strptime(cell, form), None)
    return np.nan


def calendar(days: V, part: str) -> V:
    """Monday is weekday 0. The month runs smoothly from 0 to 12. Only operators are used, so ONNX can follow."""
    d: float = days  # type: ignore[assignment]
    if part == "weekday":
        d = (d // 1 + 5) % 7
    elif part == "month":
        d = d / DAYS_PER_YEAR % 1 * 12
    elif part == "hour":
        d = d % 1 * 24
    elif part == "monthday":  # With years that start in March, the leap day is last, and five months have 153 days.
        d = (d // 1 - 60) % 146_097
        year = (d - d // 1460 + d // 36_524 - d // 146_096) // 365
        d = d - year * 365 - year // 4 + year // 100
        d = (d * 5 + 2) % 153 // 5 + 1
    return d  # type: ignore[return-value]
