"""What a user may have to say about a table."""

from collections.abc import Sequence
from dataclasses import dataclass

from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.errors import ConfigurationError


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How to read a table. Whatever is None is worked out from its first rows.

    Attributes:
        header_row: The number of the row with the column names, counted from 1, or 0 if there is none.
        separator: The character between the fields of a text file.
        decimal: The decimal mark, "." or ",".
        date_order: "dmy" or "mdy", for dates such as 03/04/2024.
        encoding: That of a text file. The default is UTF-8, with or without a byte-order mark.
        sheet: The name of a workbook's sheet.
        missing: Further spellings of a missing value.
        limits: How large the file may claim to be.
    """

    header_row: int | None = None
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    missing: tuple[str, ...] = ()
    limits: Limits = DEFAULT_LIMITS

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ConfigurationError(f'The decimal mark must be "." or ",", but is {self.decimal!r}.')
        if self.date_order not in (None, "dmy", "mdy"):
            raise ConfigurationError(f'The order of dates must be "dmy" or "mdy", but is {self.date_order!r}.')
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise ConfigurationError(f'The separator must be one character such as ";", but is {self.separator!r}.')


@dataclass(frozen=True, kw_only=True)
class Roles:
    """What the user said about columns, each given as `Table.index` takes it."""

    targets: Sequence[str] = ()
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
