"""Which files a model was trained on, so that figures on them are not taken for held-out ones."""

import hashlib
from pathlib import Path

from flatgrad.network.network import Network
from flatgrad.network.records import Record

TRAINED_ON = Record("trained_on", list[str])
_SAMPLED_BYTES = 1 << 20


def note_training_data(net: Network, data: Path | None) -> None:
    if data and (mark := _fingerprint(data)) and mark not in (marks := TRAINED_ON.of(net) or []):
        TRAINED_ON.put(net, [*marks, mark])


def was_trained_on(net: Network, data: Path) -> bool:
    return _fingerprint(data) in (TRAINED_ON.of(net) or ())


def _fingerprint(path: Path) -> str | None:
    """Of a file's size and start, or of the names in a folder."""
    if path.is_dir():
        content = repr(sorted(file.relative_to(path).as_posix() for file in path.rglob("*"))).encode()
    elif path.is_file():
        with path.open("rb") as file:
            content = b"%d %s" % (path.stat().st_size, file.read(_SAMPLED_BYTES))
    else:
        return None
    return hashlib.sha256(content).hexdigest()[:16]
