"""`regdsl fit` and `regdsl explain`."""

import json
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from regdsl.api import fitting, inspection
from regdsl.api.results import Fit
from regdsl.cli.directories import fit_directory, is_directory_input
from regdsl.cli.labeling import add_answers
from regdsl.cli.loading import Job, load_job
from regdsl.cli.model_inputs import read_test_rows
from regdsl.cli.options import (
    Answers,
    AsJson,
    Classes,
    Constraints,
    DataOptions,
    JobCount,
    Scheduler,
    Solver,
    SpecPath,
    TimeLimit,
    Tolerance,
)
from regdsl.cli.outputs import check_outputs, write_outputs
from regdsl.cli.settings import list_spec_files
from regdsl.common.errors import Error, ignore_data_warnings, warn
from regdsl.data.frames import Columns
from regdsl.data.frames.table import FileFormat
from regdsl.data.frames.text_column import is_unknown
from regdsl.io.answers import list_sheets
from regdsl.io.spreadsheet import write_csv
from regdsl.model.held_out import HeldOut
from regdsl.reporting.contributions import create_coefficient_columns
from regdsl.reporting.tables import convert_to_json


def fit(
    spec: SpecPath,
    options: DataOptions,
    test: Annotated[
        Path | None, Option(metavar="DATA", exists=True, help="Held-out rows to score the model on.")
    ] = None,
    answers: Answers = None,
    classes: Classes = None,
    constraints: Constraints = None,
    solver: Solver = "auto",
    tol: Tolerance = 1e-6,
    n_jobs: JobCount = None,
    time_limit: TimeLimit = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="MODEL", help="Save the model.")] = None,
    coef: Annotated[Path | None, Option(metavar="CSV", help="Write the coefficients.")] = None,
    report: Annotated[Path | None, Option(metavar="HTML", help="Write the summary and plots as one page.")] = None,
    as_json: AsJson = False,
    scheduler: Scheduler = None,
) -> None:
    """Fit a spec to data, and print a summary."""
    sheets = list_sheets(answers or ())
    input_paths = [*list_spec_files(spec, options.settings), options.data, test, constraints, *sheets]
    check_outputs([output, coef, report], input_paths)
    arguments: dict[str, Any] = {"solver": solver, "tol": tol, "n_jobs": n_jobs, "time_limit": time_limit}
    if is_directory_input(options, scheduler):
        if answers or classes:
            raise Error("--answers and --classes do not work on a directory of Parquet files")
        model, target_names = fit_directory(spec, options, constraints, arguments, scheduler)
        columns = model.columns
    else:
        job = load_job(spec, options, constraints)
        job = add_answers(job, sheets, classes)
        if coef and job.spec.kernel_call is not None:
            raise Error("a kernel model has no coefficient for each column; leave out --coef")
        model = fitting.fit(job.spec, job.X, job.y, **job.per_row, **arguments)
        target_names = job.target_names
        columns = job.columns
        if not answers:
            _warn_of_unlabeled_rows(job)
    model = _store_schema(model, columns, options)
    score, test_rows = (None, None) if test is None else _score_test_data(model, options, test, target_names, scheduler)
    write_report = partial(_write_report, model, score, test_rows, target_names[0])
    write_outputs({output: model.save, coef: partial(_write_coefficients, model), report: write_report})
    if as_json:
        print(json.dumps(_create_json_object(model, score)))
    else:
        _print_summary(model, score)


def explain(spec: SpecPath, options: DataOptions, solver: Solver = "auto") -> None:
    """Show the rewrites, the solver and why it is chosen, without solving."""
    job = load_job(spec, options)
    print(inspection.explain(job.spec, job.X, job.y, solver, **job.per_row))


def _warn_of_unlabeled_rows(job: Job) -> None:
    """Unknown values are usual among several labels, but in a single target they may be a mistake."""
    if len(job.target_names) == 1 and (unknown_mask := is_unknown(job.Y[:, 0])).any():
        location = job.table.describe_cell(int(np.argmax(unknown_mask)), job.target_names[0])
        warn(f"{location} has no value; such rows ({unknown_mask.sum():,} of {len(job.Y):,}) count as unlabelled")


def _store_schema(model: Fit, columns: Columns | None, options: DataOptions) -> Fit:
    """Return `model` with the columns of its roles. Generated names are stored only if there is more to replay."""
    roles = {role: name for role in ("task", "offset", "exposure", "id") if (name := getattr(options, role))}
    if columns is None or (model.columns is None and not roles and columns.file_format == FileFormat()):
        return model
    return replace(model, columns=replace(columns, roles=roles))


def _score_test_data(
    model: Fit, options: DataOptions, path: Path, target_names: tuple[str, ...], scheduler: str | None
) -> tuple[float, dict[str, Any] | None]:
    """Return the score and, unless they are distributed, the rows as the arguments of `Fit.score`."""
    if not path.is_dir():
        rows = read_test_rows(model, options, path, target_names)
        return model.score(**rows), rows
    from regdsl.cli.cluster import score_directory

    return score_directory(model, options, path, target_names, scheduler), None


def _get_metric_name(model: Fit) -> str:
    return "exact_match" if model.predictor.target.kind == "multilabel" else model.metric_name


def _format_score(model: Fit, score: float) -> str:
    return f"{_get_metric_name(model).replace('_', ' ')}: {score:.4f}"


def _write_coefficients(model: Fit, path: Path) -> None:
    columns = create_coefficient_columns(model)
    write_csv(path, list(columns), columns.values())


def _write_report(
    model: Fit, score: float | None, test_rows: dict[str, Any] | None, target_name: str, path: Path
) -> None:
    from regdsl.reporting.report import write_report

    with ignore_data_warnings():  # scoring has issued them
        held_out = None if test_rows is None else HeldOut.from_predictor(model.predictor, model.bind_rows(**test_rows))
    write_report(model, path, held_out, target_name, [] if score is None else [("test", [_format_score(model, score)])])


def _create_json_object(model: Fit, score: float | None) -> object:
    fields = {
        "solver": model.solver,
        "objective": model.objective,
        "gap": model.gap,
        "converged": bool(model.converged),
        "iterations": int(model.iterations),
        "rows": model.shape[0],
        "features": model.shape[1],
        "nonzeros": int(np.count_nonzero(model.predictor.coef)),
        "chosen": model.chosen,
        "spec": model.spec,
        "notes": model.notes,
        "stats": model.stats and asdict(model.stats),
        **({} if score is None else {"test_metric": _get_metric_name(model), "test_score": score}),
    }
    return convert_to_json(fields)


def _print_summary(model: Fit, score: float | None) -> None:
    if sys.stdout.isatty():
        from rich.console import Console

        from regdsl.reporting.summary import render_summary

        Console().print(render_summary(model))
    else:
        print(model.summary())
    if score is not None:
        print(f"\ntest {_format_score(model, score)}")
