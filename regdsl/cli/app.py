"""Assembles the commands, and converts errors, warnings and Ctrl-C to plain lines and exit codes."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from regdsl.cli.options import expand_data_options
from regdsl.cli.process import INTERRUPT_EXIT_CODE, install_interrupt_handler, replace_standard_output
from regdsl.common.errors import Error
from regdsl.common.escaping import escape_lines
from regdsl.extensions import load_plugins

_ERROR_EXIT_CODE = 2
# Most of a short run is spent importing, which allocates many objects and leaves little garbage.
_GC_THRESHOLD = 200_000
_COMMAND_MODULES = {
    "fit": "regdsl.cli.fit",
    "predict": "regdsl.cli.predict",
    "evaluate": "regdsl.cli.evaluate",
    "add-task": "regdsl.cli.add_task",
    "explain": "regdsl.cli.fit",
    "compare": "regdsl.cli.compare",
    "query": "regdsl.cli.query",
    "check": "regdsl.cli.specs",
    "fmt": "regdsl.cli.specs",
}


def _create_app(arguments: Sequence[str]) -> typer.Typer:
    """Import only the command that `arguments` name, if they name one."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_start_command)
    for name in _COMMAND_MODULES.keys() & arguments[:1] or _COMMAND_MODULES:
        command = getattr(import_module(_COMMAND_MODULES[name]), name.replace("-", "_"))
        app.command(name)(expand_data_options(command))
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"regdsl {version('regdsl')}")
        raise typer.Exit


def _start_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Structured regularization: write down a loss and what you know, and get the certified optimum."""
    load_plugins()


def run(arguments: Sequence[str]) -> int:
    """Run one command in this process, and return its exit code."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _print_message("warning", " ".join(str(message).splitlines()))
        try:
            try:
                _create_app(arguments)(list(arguments), prog_name="regdsl")
            finally:
                sys.stdout.flush()
        except SystemExit as exit_request:
            return int(exit_request.code or 0)
        except Error as error:
            _print_message("error", str(error))
        except MemoryError:
            _print_message("error", "there is not enough memory for this job")
    return _ERROR_EXIT_CODE


def _print_message(severity: str, message: str) -> None:
    print(f"{severity}:", escape_lines(message.expandtabs(1)), file=sys.stderr)


def main() -> NoReturn:
    gc.set_threshold(_GC_THRESHOLD)
    replace_standard_output()
    interrupted = install_interrupt_handler()
    exit_code = INTERRUPT_EXIT_CODE
    try:
        exit_code = run(sys.argv[1:])
    except BaseException:  # compiled code may convert KeyboardInterrupt to another exception
        if not interrupted.is_set():
            raise
    if interrupted.is_set():
        exit_code = INTERRUPT_EXIT_CODE
        # Dask's cleanup at exit would print the tracebacks of its unfinished tasks.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    gc.freeze()
    sys.exit(exit_code)
