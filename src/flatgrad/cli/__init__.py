"""The command line. Progress and notices go to standard error, results to standard output."""

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    from flatgrad.cli.app import app

    app(arguments, prog_name="flatgrad")
