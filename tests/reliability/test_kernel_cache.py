"""The cache of machine code saves time, and nothing about it can stop a program or make it wrong."""

import os
import re
import shutil
from pathlib import Path

import pytest

import flatgrad
from flatgrad.backends.cpu import kernel_cache
from tests.reliability.support import output_of, run_python, start_python
from tests.support import ROOT

PACKAGE = Path(flatgrad.__file__).parent
PREDICT = """
from flatgrad.backends.cpu import jit
assert fg.MultiLayerNetwork([fg.ActivationLayer("relu")], input_shape=(2,)).predict([[-1, 2]]).tolist() == [[0, 2]]
print(jit.compilations)
"""


def compilations(folder, prelude="", **options):
    return int(run_python(prelude + PREDICT, FLATGRAD_CACHE_DIR=folder, **options))


@pytest.fixture(scope="module")
def filled_at_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache") / "not" / "there"
    processes = [start_python(PREDICT, FLATGRAD_CACHE_DIR=folder) for _ in range(4)]
    assert sum(int(output_of(process)) for process in processes) >= len(os.listdir(folder)) >= 4
    return folder


@pytest.fixture
def warm(filled_at_once, tmp_path):
    return shutil.copytree(filled_at_once, tmp_path / "cache")


def test_after_several_processes_filled_it_at_once_the_next_compiles_nothing(warm):
    assert compilations(warm) == 0
    assert not list(warm.glob("*.tmp"))


def test_a_second_process_trains_without_compiling():
    code = "from flatgrad.backends.cpu import jit\nnetwork().fit(X, Y)\nprint(jit.compilations)"
    run_python(code, PYTHONHASHSEED=1)
    assert run_python(code, PYTHONHASHSEED=2) == "0"


def test_damaged_entries_are_compiled_again(warm):
    emptied, cut, flipped, swapped = sorted(warm.iterdir())[:4]
    swapped.write_bytes(emptied.read_bytes())
    emptied.write_bytes(b"")
    os.truncate(cut, 200)
    code = bytearray(flipped.read_bytes())
    code[len(code) // 3] ^= 1
    flipped.write_bytes(code)
    assert [compilations(warm), compilations(warm)] == [4, 0]


def test_the_key_covers_every_module_that_generates_kernels():
    modules = [PACKAGE / "backends/cpu/emitter.py", *PACKAGE.glob("backends/cpu/kernels/*.py")]
    imported = {name for path in modules for name in re.findall(r"(?:from|import) flatgrad\.(\S+)", path.read_text())}
    assert {name for name in imported if not name.startswith("backends.cpu")} <= {
        "core.dtypes",
        "core.program",
        "errors",
    }


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_nothing_is_read_from_or_written_to_a_place_that_others_can_write_to(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATGRAD_CACHE_DIR", str(folder := tmp_path / "cache"))
    before = os.umask(0)
    try:
        kernel_cache.write("entry", b"code")
    finally:
        os.umask(before)
    assert kernel_cache.read("entry") == b"code"
    (folder / "entry").chmod(0o664)
    assert kernel_cache.read("entry") is None
    kernel_cache.write("entry", b"code")
    assert kernel_cache.read("entry") == b"code"
    for mode in (0o770, 0o1777):
        folder.chmod(mode)
        with pytest.warns(flatgrad.FlatgradWarning, match="Other users can write"):
            assert (kernel_cache.read("entry"), kernel_cache.write("other", b"code")) == (None, None)
    assert os.listdir(folder) == ["entry"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_another_users_entries_are_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATGRAD_CACHE_DIR", str(folder := tmp_path / "cache"))
    kernel_cache.write("entry", b"code")
    if os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(flatgrad.FlatgradWarning, match="Other users can write"):
        assert kernel_cache.read("entry") is None


def test_another_version_uses_none_of_the_entries(warm, tmp_path):
    upgraded = shutil.copytree(PACKAGE, tmp_path / "site" / "flatgrad")
    with (upgraded / "backends" / "cpu" / "host.py").open("a") as source:
        source.write("# a later release\n")
    entries = len(os.listdir(warm))
    assert compilations(warm, PYTHONPATH=f"{upgraded.parent}{os.pathsep}{ROOT}") == entries


def test_a_folder_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert compilations(tmp_path / "file" / "cache") > 0


def test_a_full_disk_leaves_nothing_in_the_cache(tmp_path):
    prelude = "import resource\nsys.dont_write_bytecode = True\nresource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))"
    assert compilations(tmp_path, prelude) > 0
    assert not os.listdir(tmp_path)


def test_a_read_only_install_works_for_a_user_without_a_home(tmp_path):
    """Root may write anywhere, so this also checks that nothing was written."""
    install = shutil.copytree(PACKAGE, tmp_path / "site" / "flatgrad")
    before = sorted(tmp_path.rglob("*"))
    prelude = f"import pwd\npwd.getpwuid = {{}}.__getitem__\nassert fg.__path__ == [{str(install)!r}]"
    variables = {"HOME": None, "XDG_CACHE_HOME": None, "PYTHONPATH": f"{install.parent}{os.pathsep}{ROOT}"}
    for path in before:
        path.chmod(0o555)
    assert compilations(None, prelude, cwd=tmp_path, PYTHONDONTWRITEBYTECODE=1, **variables) > 0
    assert sorted(tmp_path.rglob("*")) == before
