"""Records what later releases must keep to: python -m tests.release.record [--models]

The list of public names is written anew. With --models, so are the stored files of the current format version;
do that only while that version is unreleased.
"""

import argparse

from flatgrad.formats.dl4j.sidecar import FORMAT_VERSION
from tests.release import interface, stored

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", action="store_true")
    if parser.parse_args().models:
        stored.write(stored.FOLDER / f"version-{FORMAT_VERSION}")
    interface.FOLDER.mkdir(exist_ok=True)
    for part in interface.PARTS:
        (interface.FOLDER / f"{part}.txt").write_text(interface.describe(part))
