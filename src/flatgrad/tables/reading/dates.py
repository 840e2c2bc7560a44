"""Dates and times of day as numbers. A time zone is passed over: the local clock is what people act by."""

import math
import re
from collections.abc import Collection
from datetime import date

import numpy as np

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_PART = r"(\d{1,4}|[a-z]{3,9})"
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([ap]m)? ?(?:z|utc|[-+]\d\d(?::?\d\d)?)?"
_MOMENT = re.compile(rf"{_PART}[-/. ]+{_PART}[-/., ]+(\d{{1,4}})(?:[t ,]+{_CLOCK})?")
_TIME = re.compile(_CLOCK)
_START = date(2000, 1, 1).toordinal()

UNIX_DAYS = _START - date(1970, 1, 1).toordinal()
"""Days count from 2000, so that float32 tells minutes apart."""

DAYS_PER_YEAR = 365.2425
PARTS = ("day", "weekday", "month", "hour")


def _share_of_day(hours: str | None, minutes: str, seconds: str | None, half: str | None) -> float:
    if hours is None:
        return 0.0
    hour = int(hours) % 12 + 12 * (half == "pm") if half else int(hours)
    share = (hour + int(minutes) / 60 + float((seconds or "0").replace(",", ".")) / 3600) / 24
    return share if share <= 1 and int(minutes) < 60 else math.nan


def days_of(text: str, day_first: bool) -> float:
    """Days since the start of 2000, or for a time alone a share of a day. NaN for other text."""
    text = " ".join(text.lower().split())
    if clock := _TIME.fullmatch(text):
        return _share_of_day(*clock.groups())
    if not (found := _MOMENT.fullmatch(text)):
        return math.nan
    first, second, third = found.groups()[:3]
    if len(first) == 4 and first.isdecimal():
        year, month, day = first, second, third
    else:
        is_day_first = second.isalpha() or (day_first and not first.isalpha())
        year, month, day = (third, second, first) if is_day_first else (third, first, second)
    try:
        number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
        century = 0 if len(year) > 2 else 2000 if int(year) < 69 else 1900
        return date(century + int(year), number, int(day)).toordinal() - _START + _share_of_day(*found.groups()[3:])
    except ValueError:
        return math.nan


def read_days(texts: Collection[str], day_first: bool | None) -> np.ndarray:
    """With None, the order is that in which more of them are dates. On a tie, those that it would change are NaN."""
    if day_first is not None:
        return np.array([days_of(text, day_first) for text in texts], np.float64)
    worse, better = sorted((read_days(texts, order) for order in (False, True)), key=lambda x: np.isfinite(x).sum())
    return better if np.isfinite(better).sum() > np.isfinite(worse).sum() else np.where(better == worse, better, np.nan)


def calendar(days: np.ndarray, part: str) -> np.ndarray:
    """Monday is weekday 0. The month runs smoothly from 0 to 12."""
    if part == "weekday":
        return (np.floor(days) + 5) % 7
    return days / DAYS_PER_YEAR % 1 * 12 if part == "month" else days % 1 * 24 if part == "hour" else days
