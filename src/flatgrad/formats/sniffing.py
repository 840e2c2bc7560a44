"""Names a file by its first bytes, so that an error can say what was given instead of what was needed."""

import re
from collections.abc import Iterable
from typing import IO, NamedTuple

from flatgrad.formats.nd4j import COUNT_CODES

JAVA_SERIALIZED = b"\xac\xed\x00\x05"

_ARRAY = rb"\x00.(%b)" % "|".join(COUNT_CODES).encode()
_KERAS_ADVICE = "Open it with flatgrad.from_keras"


class FileKind(NamedTuple):
    name: str
    description: str


_BY_START = {
    rb"\Z": FileKind("empty", "empty"),
    rb"PK(\x03\x04|\x05\x06)": FileKind("zip", "a zip archive. If it is a model, open it with flatgrad.load"),
    _ARRAY: FileKind("array", "a single ND4J array, with no network around it. Read it with flatgrad.read_array"),
    rb"[\x01-\x3f]" + _ARRAY: FileKind("dataset", "an ND4J DataSet. Read it with flatgrad.load_dataset"),
    rb"(\x00\x00..){4}" + _ARRAY: FileKind("multi_dataset", "an ND4J MultiDataSet. Read it with flatgrad.load_dataset"),
    rb"\x00\x0aNORMALIZER": FileKind("normalizer", "a DL4J normalizer. Read it with flatgrad.load_normalizer"),
    JAVA_SERIALIZED + rb".*weka\.": FileKind(
        "java", "a Java-serialized Weka classifier. In Java, take its network out and save it with ModelSerializer"
    ),
    JAVA_SERIALIZED + rb".*org\.deeplearning4j\.nn": FileKind(
        "java", "a Java-serialized DL4J network. In the release that wrote it, save it again with ModelSerializer"
    ),
    JAVA_SERIALIZED: FileKind("java", "a Java-serialized object, which only the Java program that wrote it can read"),
    rb"version https://git-lfs": FileKind(
        "lfs", "a Git LFS pointer, not the file itself. Fetch that with: git lfs pull"
    ),
    rb"\x89HDF": FileKind("hdf5", f"an HDF5 file, probably a Keras model. {_KERAS_ADVICE}"),
    rb"\x93NUMPY": FileKind("numpy", "a NumPy array. Read it with numpy.load"),
    rb"\x80[\x02-\x05]": FileKind("pickle", "a Python pickle, which flatgrad never opens"),
    rb"\x1f\x8b": FileKind("gzip", "compressed with gzip. Unpack it first"),
    rb"\x08[\x01-\x0f]\x12": FileKind("onnx", "probably an ONNX model. Run it with ONNX Runtime"),
    rb"(?i)\s*<(!doctype|html)": FileKind("html", "a web page. Download the raw file instead"),
    rb"(\xef\xbb\xbf)?\s*\{": FileKind(
        "json", "JSON text. A configuration alone has no weights: use the zip that ModelSerializer writes"
    ),
}

_BY_ENTRY = {
    r"saved_model\.pb|\.pb$|\.ckpt|\.meta$|\.tflite$|(^|/)checkpoint$": "a TensorFlow model. Open it with TensorFlow",
    r"\.h5$": f"a Keras model. {_KERAS_ADVICE}",
    r"data\.pkl$": "a PyTorch checkpoint. Load it with PyTorch, then use flatgrad.from_torch",
    r"\.npy$": "a NumPy archive. Read it with numpy.load",
    r"(^|/)syn0\.txt$": "a DL4J word-vector model (Word2Vec or ParagraphVectors), not a network",
    r"\.class$": "a Java archive",
    r"\.(zip|bin|dl4j)$": "a zip around other files. Unpack it, and open the model inside",
}


def identify(file: IO[bytes]) -> FileKind:
    """What a seekable file holds from its position on, which stays as it is."""
    position = file.tell()
    start = file.read(512)
    file.seek(position)
    known = (kind for pattern, kind in _BY_START.items() if re.match(pattern, start, re.DOTALL))
    return next(known, FileKind("unknown", f"of an unknown kind, starting with {start[:16]!r}"))


def identify_zip(entries: Iterable[str]) -> str:
    """What a zip holds that is not a DL4J model."""
    names = list(entries)
    known = (text for pattern, text in _BY_ENTRY.items() if any(re.search(pattern, name) for name in names))
    return next(known, f"a zip with the entries {names[:5]}, but no configuration.json")
