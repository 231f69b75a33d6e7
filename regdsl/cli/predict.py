"""`regdsl predict`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from regdsl.api.results import Fit, load
from regdsl.cli.columns import extract_row_ids
from regdsl.cli.directories import is_directory_input, read_directory_header
from regdsl.cli.model_inputs import add_stored_roles, create_read_options, extract_inputs
from regdsl.cli.options import DataOptions, ModelPath, Scheduler
from regdsl.cli.outputs import check_outputs
from regdsl.common.errors import Error
from regdsl.data.frames import Table, convert_frame
from regdsl.data.frames.table import cast_to_integers_if_exact
from regdsl.io.spreadsheet import format_rows, write_blocks
from regdsl.io.tables import read_table


def predict(
    model_path: ModelPath,
    options: DataOptions,
    output: Annotated[Path | None, Option("--output", "-o", metavar="CSV", help="Write here.")] = None,
    proba: Annotated[bool, Option("--proba", help="Give each class's or label's probability.")] = False,
    times: Annotated[
        str | None, Option(metavar="T1,T2", help="Give a Cox model's probability of surviving past each time.")
    ] = None,
    scheduler: Scheduler = None,
) -> None:
    """Predict each row of DATA, as CSV. The model finds its own columns by name."""
    check_outputs([output], [model_path, options.data])
    model = load(model_path)
    if proba and not model.predictor.has_probabilities:
        raise Error(f"the {model.predictor.loss} loss gives no probabilities; leave out --proba")
    survival_times = None if times is None else _parse_times(model, times)
    is_directory = is_directory_input(options, scheduler)
    read = read_directory_header if is_directory else read_table
    table = read(options.data, create_read_options(model, options))
    options = add_stored_roles(options, model, table)
    header = [*([options.id] if options.id else []), *_get_output_names(model, proba, survival_times)]
    predict_table = partial(_predict_table, model, options, proba, survival_times)
    if is_directory:
        from regdsl.cli.cluster import map_directory

        write_blocks(
            output,
            header,
            map_directory(options.data, partial(_predict_frame, model, options, predict_table), scheduler),
        )
    else:
        write_blocks(output, header, [predict_table(table)])


def _parse_times(model: Fit, text: str) -> list[float]:
    if not model.baseline_hazards:
        raise Error(f"the {model.predictor.loss} loss gives no survival curves; leave out --times")
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise Error(f"--times takes numbers separated by commas, such as 1,2,5, got {text!r}") from None


def _get_output_names(model: Fit, proba: bool, times: Sequence[float] | None) -> Sequence[object]:
    if times is not None:
        return [f"survival_{time:.15g}" for time in times]
    target = model.predictor.target
    if target.is_matrix:
        return target.columns
    if proba and target.classes is not None:
        return list(cast_to_integers_if_exact(target.classes).tolist())
    return ["prediction"]


def _predict_table(model: Fit, options: DataOptions, proba: bool, times: Sequence[float] | None, table: Table) -> str:
    """Return the output's rows as CSV."""
    X, per_row = extract_inputs(model, table, options)
    if times is not None:
        predictions: np.ndarray = model.predict_survival(X, times, **per_row)
    else:
        predictions = model.predict_proba(X, **per_row) if proba else model.predict(X, **per_row)
    if not proba and model.classes is not None:
        predictions = cast_to_integers_if_exact(predictions)  # training labels with unknown values were floats
    id_columns = [extract_row_ids(table, options.id)] if options.id else []
    return format_rows([*id_columns, *np.reshape(predictions, (len(table), -1)).T])


def _predict_frame(model: Fit, options: DataOptions, predict_table: Callable[[Table], str], frame: Any) -> str:
    if not len(frame):
        return ""
    table = convert_frame(frame, str(options.data)).match_names(create_read_options(model, options).mentioned_names)
    return predict_table(table)
