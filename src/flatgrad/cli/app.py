"""The commands, put together."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

import flatgrad
from flatgrad.cli import console
from flatgrad.cli.evaluate import evaluate, report
from flatgrad.cli.export import export
from flatgrad.cli.inspect import inspect
from flatgrad.cli.options import with_groups
from flatgrad.cli.predict import predict
from flatgrad.cli.train import train
from flatgrad.cli.verify import verify
from flatgrad.errors import FlatgradError

app = typer.Typer(
    help="Train neural networks on tables, arrays and images, and use Deeplearning4j's models without Java.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        console.show(f"flatgrad {flatgrad.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


def _with_messages(command: Callable[..., None]) -> Callable[..., None]:
    """Warnings become notices, and a mistake of the user's becomes one message."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with console.showing_notices():
                return command(**arguments)
        except BrokenPipeError:
            raise  # Typer ends quietly, as when output is piped into `head`
        except FlatgradError as error:
            console.tell(f"Error: {error}")
        except OSError as error:
            console.tell(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
        except MemoryError:
            console.tell("Error: out of memory. Use smaller layers, batches or chunks of data.")
        raise typer.Exit(1)

    return run


for _command in (train, predict, evaluate, report, inspect, verify, export):
    app.command()(_with_messages(with_groups(_command)))
