"""Which files make up a Parquet table, and what their footers claim: Polars unpacks whatever it finds."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TypeAlias
from urllib.parse import unquote

from flatgrad.core.limits import Limits
from flatgrad.errors import FormatError

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")

Thrift: TypeAlias = "int | list[Thrift] | dict[int, Thrift] | None"

# The numbers of the fields in parquet.thrift.
_ROW_GROUPS, _COLUMNS, _META_DATA, _NUM_VALUES, _UNCOMPRESSED_SIZE = 4, 1, 3, 5, 6


def parquet_files(folder: Path) -> list[Path]:
    """Those at any depth, without the hidden ones and the leftovers that start with "_". Hive gives them no suffix."""
    if (folder / "_delta_log").is_dir():
        raise FormatError(f"{folder} is a Delta table, whose files may hold deleted rows. Export it as plain Parquet.")

    def is_part(path: Path) -> bool:
        if path.suffix.lower() not in (*PARQUET_SUFFIXES, "") or not path.is_file():
            return False
        if any(name[0] in "._" and "=" not in name for name in path.relative_to(folder).parts):
            return False
        with path.open("rb") as file:
            return bool(path.suffix) or file.read(4) == b"PAR1"

    return sorted(filter(is_part, folder.rglob("*")))


def partition_of(file: Path) -> dict[str, str | None]:
    """The values that the names of a file's folders give, as in town=Oslo."""
    pairs = (map(unquote, name.split("=", 1)) for name in file.parent.parts if "=" in name[1:])
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def check_parquet(title: str, files: Sequence[Path], limits: Limits) -> None:
    """A run of equal values takes a few bytes, however long it is, so each value counts as at least a byte."""
    unpacked = 0
    for path in files:
        for group in _items(_field(_footer(path), _ROW_GROUPS)):
            for column in _items(_field(group, _COLUMNS)):
                sizes = (_field(_field(column, _META_DATA), key) for key in (_NUM_VALUES, _UNCOMPRESSED_SIZE))
                unpacked += max([0, *(size for size in sizes if isinstance(size, int))])
    limits.check_unpacked(title, unpacked, sum(path.stat().st_size for path in files))


def _field(value: Thrift, number: int) -> Thrift:
    return value.get(number) if isinstance(value, dict) else None


def _items(value: Thrift) -> list[Thrift]:
    return value if isinstance(value, list) else []


def _footer(path: Path) -> Thrift:
    with path.open("rb") as file:
        end = file.seek(max(path.stat().st_size - 8, 0))
        length = int.from_bytes(file.read(4), "little")
        if file.read() != b"PAR1" or length > end:
            raise ValueError(f"{path.name} does not end as a Parquet file does, so it is another kind or cut short")
        file.seek(end - length)
        try:
            return _read(io.BytesIO(file.read(length)), 12)
        except (IndexError, RecursionError, OverflowError):
            raise ValueError(f"the footer of {path.name} is damaged") from None


def _read(stream: IO[bytes], kind: int) -> Thrift:
    """A value in Thrift's compact protocol. Only integers, lists and structs are kept."""
    match kind:
        case 4 | 5 | 6:
            number = _varint(stream)
            return number >> 1 ^ -(number & 1)
        case 1 | 2 | 3 | 7 | 8:
            size = _varint(stream) if kind == 8 else 8 if kind == 7 else 1
            if len(stream.read(size)) == size:
                return None
        case 9 | 10:
            count, inner = divmod(stream.read(1)[0], 16)
            return [_read(stream, inner) for _ in range(_varint(stream) if count == 15 else count)]
        case 12:
            fields, number = dict[int, Thrift](), 0
            while head := stream.read(1)[0]:
                step, inner = divmod(head, 16)
                number = number + step if step else _varint(stream) >> 1
                fields[number] = None if inner in (1, 2) else _read(stream, inner)  # a flag is held by its type
            return fields
    raise IndexError


def _varint(stream: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        number |= ((byte := stream.read(1)[0]) & 0x7F) << shift
        if byte < 0x80:
            break
    return number
