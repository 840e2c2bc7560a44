"""Builds the Java program in this folder, starts it, and talks to it over its standard input and output."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from conformance.expressions import Expression, from_json, java, to_json

RELEASE = "1.0.0-M2.1"
PROJECT = Path(__file__).resolve().parent
_PLATFORMS = {
    ("Linux", "x86_64"): "linux-x86_64",
    ("Linux", "aarch64"): "linux-arm64",
    ("Darwin", "x86_64"): "macosx-x86_64",
    ("Darwin", "arm64"): "macosx-arm64",
    ("Windows", "AMD64"): "windows-x86_64",
}

Arrays = np.ndarray | Sequence[np.ndarray | None] | None
"""One array, or one per input or output of a graph."""


class JavaError(Exception):
    """Java threw an exception. The message is its stack trace, followed by whatever the JVM printed."""


def has_java() -> bool:
    return all(shutil.which(tool) for tool in ("java", "mvn"))


def build(release: str = RELEASE) -> str:
    """Compile against a DL4J release, unless these sources have been already. Returns the class path."""
    sources = [PROJECT / "pom.xml", *sorted(PROJECT.glob("src/**/*.java"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    folder = PROJECT / "target" / f"{release}-{digest}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / "build"
            native = _PLATFORMS[platform.system(), platform.machine()]
            options = [f"-Ddl4j.release={release}", f"-Dnative.platform={native}", f"-Dbuild.folder={draft}"]
            subprocess.run([shutil.which("mvn") or "mvn", "-B", "-q", "compile", *options], cwd=PROJECT, check=True)
            with contextlib.suppress(OSError):  # another process finished the same build first
                draft.rename(folder)
    return os.pathsep.join([str(folder / "classes"), (folder / "classpath.txt").read_text()])


class Jvm:
    """A running DL4J. By default it starts quickly and stays small; `timing` gives it the JVM's usual settings."""

    def __init__(self, release: str = RELEASE, *, threads: int = 1, timing: bool = False) -> None:
        light = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Dorg.bytedeco.javacpp.maxBytes=2G"]
        light += ["-Dorg.bytedeco.javacpp.maxPhysicalBytes=0"]
        self._process = subprocess.Popen(
            ["java", *([] if timing else light), "-cp", build(release), "flatgrad.conformance.Main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)},
        )

    def run(self, expression: Expression) -> Any:
        """Its value: a number, string, list or array, or for any other object an expression that stands for it."""
        print(json.dumps(to_json(expression)), file=self._process.stdin, flush=True)
        noise = []
        for line in self._process.stdout:
            if line.startswith("reply "):
                reply = json.loads(line.removeprefix("reply "))
                if "error" in reply:
                    raise JavaError(reply["error"] + "".join(noise))
                return from_json(reply["value"])
            noise.append(line)
        raise RuntimeError("The JVM ended:\n" + "".join(noise))

    def load(self, path: str | os.PathLike[str]) -> JavaNetwork:
        return JavaNetwork(self, java.Net.load(os.fspath(path)))

    def build(self, configuration: Expression) -> JavaNetwork:
        """A new network from a `MultiLayerConfiguration` or `ComputationGraphConfiguration`."""
        return JavaNetwork.of(self, configuration)

    def close(self) -> None:
        self._process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class JavaNetwork:
    """A network inside the JVM. Give it arrays of its own dtype, with labels in the output's shape.

    A batch is a tuple of `Arrays`: `(x, y)` or `(x, y, mask, label_mask)`.

    Attributes:
        model: The `MultiLayerNetwork` or `ComputationGraph` itself, for `Jvm.run`.
    """

    def __init__(self, jvm: Jvm, net: Expression) -> None:
        self._run, self._net = jvm.run, jvm.run(net)
        self.model = self._net.model()

    @classmethod
    def of(cls, jvm: Jvm, source: Expression) -> Self:
        """From a DL4J network or its configuration."""
        return cls(jvm, java.Net(source))

    @property
    def params(self) -> np.ndarray:
        return _flat(self._run(self.model.params()))

    @params.setter
    def params(self, values: np.ndarray) -> None:
        self._run(self.model.params().assign(values.reshape(1, -1)).length())

    @property
    def updater_state(self) -> np.ndarray:
        return _flat(self._run(self._net.updaterState()))

    def save(self, path: str | os.PathLike[str], *, updater: bool = True) -> None:
        self._run(java.ModelSerializer.writeModel(self.model, os.fspath(path), updater))

    def predict(self, x: Arrays, mask: Arrays = None) -> list[np.ndarray]:
        """One array per output."""
        return self._run(self._net.predict(_listed(x), _listed(mask)))

    def gradients(self, *batch: Arrays) -> tuple[float, np.ndarray]:
        """The score, and the flat gradient summed over the batch."""
        score, gradient = self._run(self._net.gradients(data_set(*batch)))
        return score, _flat(gradient)

    def fit(self, batches: Sequence[Sequence[Arrays]]) -> np.ndarray:
        """Train for one epoch over the batches. Returns the score of every update."""
        return np.array(self._run(self._net.fitEpoch([data_set(*batch) for batch in batches])))

    def time_steps(self, batches: Sequence[Sequence[Arrays]], steps: int, warm_up: int) -> float:
        """The mean seconds of a training step, after `warm_up` untimed ones."""
        resident = [self._run(data_set(*batch)) for batch in batches]
        self._run(self._net.timeSteps(resident, warm_up))
        return self._run(self._net.timeSteps(resident, steps))


def data_set(x: Arrays, y: Arrays, mask: Arrays = None, label_mask: Arrays = None) -> Expression:
    """A `MultiDataSet`."""
    return java.MultiDataSet(_listed(x), _listed(y), _listed(mask), _listed(label_mask))


def _listed(arrays: Arrays) -> Any:
    return [arrays] if isinstance(arrays, np.ndarray) else arrays


def _flat(vector: np.ndarray | None) -> np.ndarray:
    return np.empty(0) if vector is None else vector.ravel()
