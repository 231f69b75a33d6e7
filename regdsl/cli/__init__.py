"""The `regdsl` command."""

from regdsl.cli.app import main, run

__all__ = ["main", "run"]
