"""`anydnn exec`"""

from __future__ import annotations

import os
import signal
import subprocess
from typing import Annotated

import typer

from anydnn.cli import options
from anydnn.errors import InputError
from anydnn.onnxruntime.replacing import replace_for_children


def execute(
    command: Annotated[list[str], typer.Argument(help="The command and its arguments, after --.")],
    device: options.DeviceOption = None,
) -> None:
    """Run a command with anydnn in onnxruntime's place."""
    replace_for_children()
    if device is not None:
        os.environ["ANYDNN_DEVICE"] = device
    try:
        if os.name == "nt":  # Its exec would return to the prompt at once.
            raise typer.Exit(subprocess.call(command))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The command would inherit Python's choice.
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot run {command[0]!r}: {reason}") from None
