"""Bounds on what a file may ask for, checked before the memory is taken."""

from dataclasses import dataclass, fields

from flatgrad.core.checks import check_count
from flatgrad.errors import FormatError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How large a file may claim to be. The defaults are above real models and data; pass `limits=` to change them.

    Attributes:
        entry_bytes: One unpacked entry of a zip.
        compression_ratio: Unpacked over packed size, for a model above `json_bytes` or data above `unpacked_bytes`.
        json_bytes, json_depth: The length and the nesting of a JSON document.
        vertices: The layers and vertices of a network.
        array_size: The elements of one array.
        parameters: The parameters of a network.
        activation_size: The values that one example takes at one layer, with open sizes as small as will fit.
        hdf5_parts: The groups, datasets and chunks of an HDF5 file.
        unpacked_bytes: What a file of data may unpack to at any compression ratio.
        row_length: The characters of one row of a text file.
        columns: The columns of a table.
        cells_per_value: The cells that a large workbook or libsvm file spans, for each one that it fills.
        image_pixels: The pixels of one image.
    """

    entry_bytes: int = 2**33
    compression_ratio: int = 200
    json_bytes: int = 2**25
    json_depth: int = 64
    vertices: int = 10_000
    array_size: int = 2**31
    parameters: int = 2**30
    activation_size: int = 2**28
    hdf5_parts: int = 2**16
    unpacked_bytes: int = 2**28
    row_length: int = 2**23
    columns: int = 2**17
    cells_per_value: int = 100
    image_pixels: int = 2**27

    def __post_init__(self) -> None:
        for limit in fields(self):
            check_count(f"The limit {limit.name}", getattr(self, limit.name))

    def check(self, limit: str, subject: str, value: int, advice: str = "") -> None:
        """Refuse a `value` above the field named `limit`."""
        if value > (allowed := getattr(self, limit)):
            raise FormatError(
                f"{subject} is {value:,}, but the limit is {allowed:,}. {advice}{' ' * bool(advice)}If you trust the "
                f"file, pass limits=flatgrad.Limits({limit}={value}), or give a command --limit {limit}={value}."
            )

    def check_unpacked(self, title: str, unpacked: int, packed: int) -> None:
        """Refuse data that unpacks to much, from very little."""
        if unpacked > self.unpacked_bytes:
            self.check("compression_ratio", f"The compression ratio of {title}", -(-unpacked // max(packed, 1)))

    def check_sparse(self, title: str, cells: int, values: int, advice: str) -> None:
        """Refuse a table that spans many cells, and fills very few. A cell takes some 64 bytes while it is read."""
        if cells * 64 > self.unpacked_bytes:
            subject = f"{title} spans {cells:,} cells, and fills {values:,}. The number of cells per value"
            self.check("cells_per_value", subject, -(-cells // max(values, 1)), advice)


DEFAULT_LIMITS = Limits()
