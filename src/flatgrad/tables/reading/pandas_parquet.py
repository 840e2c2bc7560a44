"""Parquet files in which pandas has kept types that Polars lacks: periods, and times at offsets such as +05:30."""

import base64
import re
from pathlib import Path

import msgspec
import polars as pl

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_MONTHS_IN = {"M": 1, "Q": 3, "Y": 12, "A": 12}
_SECONDS_IN = {"D": 86_400, "h": 3600, "H": 3600, "min": 60, "T": 60, "s": 1, "S": 1}
_ODD_OFFSET = re.compile(r"([-+])(\d\d):(?!00)(\d\d)")


class _Details(msgspec.Struct):
    timezone: str | None = None


class _PandasColumn(msgspec.Struct):
    field_name: str | None = None
    numpy_type: str = ""
    metadata: _Details | None = None


class _Frame(msgspec.Struct):
    columns: list[_PandasColumn] = []


def scan_parquet(path: Path, *, dates_periods: bool) -> pl.LazyFrame:
    """A period is its first day if `dates_periods`, and otherwise the number that the file holds."""
    footer = pl.read_parquet_metadata(path)
    try:
        columns = msgspec.json.decode(footer.get("pandas", "{}"), type=_Frame).columns
    except msgspec.DecodeError:
        columns = []
    zones = {column.field_name: (column.metadata or _Details()).timezone or "" for column in columns}
    offsets = {name: found for name, zone in zones.items() if name and (found := _ODD_OFFSET.fullmatch(zone))}
    source: Path | bytes = path
    if offsets and (encoded := footer.get("ARROW:schema", "").encode()):
        # Polars panics at such a zone, so it gets a copy that says UTC, and the offset is added here.
        schema = base64.b64decode(encoded)
        for offset in offsets.values():
            schema = schema.replace(offset[0].encode(), b"+00:00")
        source = path.read_bytes().replace(encoded, base64.b64encode(schema))
    frame = pl.scan_parquet(source, glob=False)
    kinds, changes = frame.collect_schema(), []
    for column in columns:
        if (name := column.field_name) is None or name not in kinds:
            continue
        cells = pl.nth(kinds.names().index(name))
        if name in offsets:
            sign, hours, minutes = offsets[name].groups()
            changes.append(cells.dt.offset_by(f"{sign.strip('+')}{int(hours)}h{int(minutes)}m"))
        elif period := re.fullmatch(r"period\[(\w+)(?:-(\w+))?\]", column.numpy_type):
            ordinals = cells if kinds[name].is_integer() else cells.ext.storage()
            changes.append((_first_day(ordinals, period[1], period[2]) if dates_periods else ordinals).alias(name))
    return frame.with_columns(changes)


def _first_day(ordinals: pl.Expr, unit: str, end: str | None) -> pl.Expr:
    """Periods are counted from 1970. One of a kind that is not known here stays such a number."""
    if unit in _MONTHS_IN:
        months = ordinals * _MONTHS_IN[unit] + (_MONTHS.index(end or "DEC") - 11)
        return pl.date(months // 12 + 1970, months % 12 + 1, 1)
    if unit == "W":
        return (ordinals * 7 - 10 + _WEEKDAYS.index(end or "SUN")).cast(pl.Date)
    return pl.from_epoch(ordinals * _SECONDS_IN[unit]) if unit in _SECONDS_IN else ordinals
