"""The `anydnn` command: argument parsing and printing."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from anydnn.cli.bench import bench
from anydnn.cli.cache import cache
from anydnn.cli.chat import chat
from anydnn.cli.devices import devices
from anydnn.cli.evaluate import evaluate
from anydnn.cli.exec import execute
from anydnn.cli.inspect import inspect
from anydnn.cli.prepare import prepare
from anydnn.cli.printing import print_note
from anydnn.cli.run import run
from anydnn.cli.train import train
from anydnn.cli.tune import tune
from anydnn.cli.verify import verify
from anydnn.errors import Error

_INTERRUPTED = 130

app = typer.Typer(
    help="Run and fine-tune ONNX models on any OpenCL device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (devices, run, chat, prepare, train, evaluate, inspect, verify, bench, tune, cache):
    app.command()(command)
app.command("exec", context_settings={"allow_interspersed_args": False})(execute)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"anydnn {version('anydnn')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 after an error's message, or with 2 after a wrong call."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_: print(f"warning: {text}", file=sys.stderr)
        try:
            app(arguments, prog_name="anydnn")
        except Error as error:
            for line in str(error).split("\n"):
                print_note(line)
            sys.exit(1)
        except SystemExit as exit:
            if exit.code != _INTERRUPTED or arguments is not None:
                raise
            # Ending by the signal itself waits for no kernel, and stops a shell's loop too.
            sys.excepthook = lambda *_: None
            raise KeyboardInterrupt from None
