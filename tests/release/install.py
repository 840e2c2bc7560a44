"""Installs flatgrad in each way into a clean environment and trains a model: python -m tests.release.install

It needs git, pip, build and a package index. The git URL installs the last commit.
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, folder, check=True):
    result = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if check and result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}")
    return result


def check_install(requirement, folder):
    venv.create(folder / "environment")
    python, flatgrad = (folder / "environment" / "bin" / name for name in ("python", "flatgrad"))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement, folder=folder)
    run(flatgrad, "train", "--out", "digits.zip", folder=folder)
    run(flatgrad, "inspect", "digits.zip", folder=folder)
    refusal = run(flatgrad, "export", "digits.zip", "digits.onnx", folder=folder, check=False)
    if not (refusal.returncode and "[onnx]" in refusal.stdout):
        sys.exit(f"Without its extra, export should name the install command, but printed:\n{refusal.stdout}")


def main():
    with tempfile.TemporaryDirectory() as built:
        run(sys.executable, "-m", "build", "--outdir", built, ROOT, folder=built)
        (wheel,), (sdist,) = Path(built).glob("*.whl"), Path(built).glob("*.tar.gz")
        for kind, requirement in {"wheel": wheel, "sdist": sdist, "git URL": f"git+{ROOT.as_uri()}"}.items():
            with tempfile.TemporaryDirectory() as folder:
                check_install(requirement, Path(folder))
            print(f"{kind}: installed, trained and inspected", flush=True)


if __name__ == "__main__":
    main()
