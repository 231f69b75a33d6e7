"""`regdsl add-task`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from regdsl.api.results import load
from regdsl.cli.columns import require_target_names
from regdsl.cli.model_inputs import add_stored_roles, create_read_options, extract_labeled_rows
from regdsl.cli.options import DataOptions, ModelPath
from regdsl.cli.outputs import check_outputs
from regdsl.io.tables import read_table


def add_task(
    model_path: ModelPath,
    options: DataOptions,
    output: Annotated[
        Path, Option("--output", "-o", metavar="MODEL", help="Save the extended model.", show_default=False)
    ],
    strength: Annotated[float, Option(metavar="FACTOR", help="Above 1, stay closer to the known tasks.")] = 1.0,
) -> None:
    """Add the tasks of DATA to a multi-task model, with its known tasks as their prior."""
    check_outputs([output], [model_path, options.data])
    model = load(model_path)
    table = read_table(options.data, create_read_options(model, options, options.target or ()))
    options = add_stored_roles(options, model, table)
    rows = extract_labeled_rows(model, table, options, require_target_names(table, options))
    extended = model.add_task(**rows, strength=strength)
    extended.save(output)
    old_count, new_count = (each.predictor.trained_mask.any(axis=0).sum() for each in (model, extended))
    print(f"added {new_count - old_count:,} to {old_count:,} tasks, from {len(table):,} rows")
