"""ARFF and libsvm files, which SciPy and scikit-learn read."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from flatgrad.data.notices import option
from flatgrad.errors import FormatError
from flatgrad.tables.reading.files import TextFile
from flatgrad.tables.reading.frames import Frames, RowChunk

_LIBSVM_LINE = re.compile(r"[-+]?[\d.][-+\d.,eE]*(\s+qid:\d+)?(?P<pairs>(\s+\d+:[^\s:]+)*)")
_FEATURE = re.compile(r"feature (\d+)")


def read_typed_text(file: TextFile, expected: Iterable[str]) -> "Frames | Libsvm | None":
    """The table in an ARFF or libsvm file, whatever the file is called, or None for any other text."""
    lines = [text for line in file.start if (text := line.partition("#")[0].strip()) and text[0] != "%"]
    if lines and lines[0].lower().startswith("@relation"):
        return Frames(str(file.path), _read_arff(file), file.limits)
    pairs = [match and match["pairs"].split() for match in map(_LIBSVM_LINE.fullmatch, lines)]
    is_clock = all(re.fullmatch(r"\d\d?:[0-5]\d", " ".join(row or ())) for row in pairs)
    return Libsvm(file, expected) if None not in pairs and any(pairs) and not is_clock else None


def _read_arff(file: TextFile) -> pl.DataFrame:
    from scipy.io import arff

    with file.open() as stream:  # SciPy holds categories as ASCII
        text = stream.read().encode("ascii", "xmlcharrefreplace").decode()
    # SciPy gives each row the room for the longest value of each attribute.
    widths = (max(map(len, line.split(","))) for line in re.findall(r"(?im)^[ \t]*@attribute[^{\n]*\{(.*)", text))
    file.limits.check_unpacked(str(file.path), sum(widths) * text.count("\n"), file.path.stat().st_size)
    try:
        records, about = arff.loadarff(io.StringIO(text, newline=None))
    except (arff.ArffError, NotImplementedError, ValueError, IndexError, StopIteration) as error:
        raise FormatError(
            f"{file.path} is an ARFF file that SciPy cannot read ({str(error) or 'it has no @data'}). It takes dense "
            "rows of numeric, nominal and date attributes. Correct the file, or save it as CSV."
        ) from None
    return pl.DataFrame([_attribute(name, records[name], *about[name]) for name in about.names()])


def _attribute(name: str, values: np.ndarray, kind: str, choices: Any) -> pl.Series:
    def restored(text: str) -> str:
        return re.sub(r"&#(\d+);", lambda match: chr(int(match[1])), text)

    if kind != "nominal":
        return pl.Series(restored(name), values if kind == "numeric" else values.astype(str))
    cells = [None if value == b"?" else restored(value.decode()) for value in values]
    return pl.Series(restored(name), cells, pl.Enum(list(dict.fromkeys(map(restored, choices)))))


class Libsvm:
    """Offers what `Frames` does: the column "label", and "feature N" for each index that occurs or is expected."""

    def __init__(self, file: TextFile, expected: Iterable[str]) -> None:
        from sklearn.datasets import load_svmlight_file

        with file.open() as stream:
            content = io.BytesIO(stream.read().encode())
        try:
            # Indices stay as they are written: a guess at their base could differ between two files.
            x, self._labels = load_svmlight_file(content, zero_based=True)
        except (ValueError, OverflowError) as error:
            raise FormatError(
                f"{file.path} is a libsvm file that scikit-learn cannot read ({error}). Each row needs one label, "
                f"and then index:value pairs in rising order. If it is no such file, give {option('separator')}."
            ) from None
        indices = sorted({*x.indices.tolist(), *(int(m[1]) for name in expected if (m := _FEATURE.fullmatch(name)))})
        advice = "For sparse data, give fit the matrix that sklearn.datasets.load_svmlight_file returns."
        file.limits.check("columns", f"The number of features in {file.path}", len(indices), advice)
        # Columns that only the model knows are not the file's doing.
        file.limits.check_sparse(str(file.path), x.shape[0] * len(np.unique(x.indices)), x.nnz + x.shape[0], advice)
        self._x = type(x)((x.data, np.searchsorted(indices, x.indices), x.indptr), (x.shape[0], len(indices)))
        self.names = ["label", *(f"feature {index}" for index in indices)]
        self.nominal = set[int]()

    def chunks(self, size: int) -> Iterator[RowChunk]:
        for start in range(0, len(self._labels), size):
            values = np.column_stack([self._labels[start : start + size], self._x[start : start + size].toarray()])
            yield RowChunk(np.arange(len(values)) + start + 1, [pl.Series(cells) for cells in values.T])
