"""What any release wrote keeps its meaning."""

import io
import pkgutil

import numpy as np
import polars as pl
import polars.testing
import pytest

import flatgrad as fg
from flatgrad.formats.dl4j.sidecar import FORMAT_VERSION
from tests.release import pickles, stored

FOLDERS = {version: stored.FOLDER / f"version-{version}" for version in range(1, FORMAT_VERSION + 1)}


@pytest.fixture(params=FOLDERS)
def folder(request):
    return FOLDERS[request.param]


@pytest.mark.parametrize(("version", "name"), [(n, name) for n in FOLDERS for name in stored.names_in(FOLDERS[n])])
def test_a_stored_model_predicts_and_goes_on_training_as_it_did(version, name):
    folder = FOLDERS[version]
    net, expected = fg.load(folder / f"{name}.zip"), np.load(folder / f"{name}.npz")
    assert (net.iteration, net.epoch, net.position, net.metadata) == (4, 1, (4, stored.ROWS), stored.METADATA)
    for key, values in stored.results(net, expected["x"], expected["y"]).items():
        np.testing.assert_allclose(values, expected[key], rtol=0, atol=1e-5, err_msg=key)


def test_a_stored_table_model_encodes_its_columns_as_it_did(folder):
    predicted = pl.read_csv(io.StringIO(stored.command("predict", folder / "table.zip", folder / "table.csv")))
    polars.testing.assert_frame_equal(predicted, pl.read_csv(folder / "table-predictions.csv"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_stored_messages_hold_the_same_bits(dtype, folder):
    expected = np.array(stored.MESSAGE, dtype)
    from_bytes = fg.ParameterVector.from_bytes((folder / f"message-{dtype}.bin").read_bytes())
    from_text = fg.ParameterVector.from_string((folder / f"message-{dtype}.txt").read_text(), dtype)
    assert from_bytes.values.tobytes() == from_text.values.tobytes() == expected.tobytes()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize(
    ("release", "kind"), [(path.parent.name, path.name.split(".")[0]) for path in sorted(pickles.FOLDER.glob("*/*.xz"))]
)
def test_a_stored_pickle_gives_what_it_gave(release, kind):
    if kind.endswith("modules"):
        pytest.importorskip("torch")
    for name, (subject, arguments, expected) in pickles.read(release, kind).items():
        results = pickles.RESULTS[kind](subject, *arguments)
        for key, values in expected.items():
            np.testing.assert_allclose(results[key], values, rtol=1e-5, atol=1e-5, err_msg=f"{name}: {key}")


@pytest.mark.parametrize("listing", sorted(pickles.FOLDER.glob("*/classes.txt")), ids=lambda path: path.parent.name)
def test_every_class_is_found_where_a_pickle_looks_for_it(listing):
    for path in listing.read_text().split():
        assert pkgutil.resolve_name(path).__name__ == path.partition(":")[2]
