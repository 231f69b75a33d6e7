"""`regdsl evaluate`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from regdsl.api.evaluation.candidates import Candidate
from regdsl.api.evaluation.nested import FitOptions, evaluate_candidates
from regdsl.api.fitting import limit_resources
from regdsl.cli.labeling import add_answers
from regdsl.cli.loading import Job, load_job
from regdsl.cli.options import Answers, AsJson, Classes, Constraints, DataOptions, JobCount, Solver, Tolerance
from regdsl.cli.outputs import check_image_path, check_outputs, write_image, write_outputs
from regdsl.cli.settings import find_used_names, list_spec_files
from regdsl.common.errors import Error
from regdsl.io.answers import list_sheets
from regdsl.training.binding import bind_data


def evaluate(
    specs: Annotated[list[Path], Argument(metavar="SPEC...", help="The .reg files to compare.", show_default=False)],
    options: DataOptions,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="The score; by default the first spec's, or else that of fit --test.")
    ] = None,
    cv: Annotated[int, Option("--cv", "--folds", metavar="N", min=2, help="The number of outer folds.")] = 5,
    learning_curve: Annotated[bool, Option("--learning-curve", help="Repeat with fewer labeled rows.")] = False,
    label_counts: Annotated[
        str | None, Option(metavar="N,N,...", help="The learning curve's numbers of labeled rows.")
    ] = None,
    baselines: Annotated[bool, Option(help="Evaluate the null model and a tuned l2 too.")] = True,
    answers: Answers = None,
    classes: Classes = None,
    constraints: Constraints = None,
    solver: Solver = "auto",
    tol: Tolerance = 1e-6,
    n_jobs: JobCount = None,
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="The limit of each fit.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run the fits on this Dask scheduler.")] = None,
    plot: Annotated[
        Path | None, Option(metavar="IMAGE", help="Plot the scores or the learning curve: png, svg or pdf.")
    ] = None,
    report: Annotated[Path | None, Option(metavar="HTML", help="Write the table, plots and diagnostics.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare specs by nested cross-validation, beside the null model and plain l2."""
    if options.data.suffix == ".reg":
        raise Error(f"the last argument must be the data, as in evaluate A.reg B.reg data.csv, got {options.data}")
    check_image_path(plot)
    spec_files = [file for path in specs for file in list_spec_files(path, options.settings)]
    sheets = list_sheets(answers or ())
    check_outputs([plot, report], [*spec_files, options.data, constraints, *sheets])
    points = learning_curve if label_counts is None else _parse_label_counts(label_counts)
    jobs = [add_answers(job, sheets, classes) for job in _load_jobs(specs, options, constraints)]
    candidates = {
        name: Candidate(job.spec, bind_data(job.spec, job.X, job.y, **job.per_row))
        for name, job in zip(_name_specs(specs), jobs, strict=True)
    }
    with limit_resources(n_jobs, None), _use_scheduler(scheduler):
        fit_options = FitOptions(solver, tol, time_limit)
        evaluation = evaluate_candidates(candidates, metric, cv, fit_options, points, baselines=baselines)
    evaluation = replace(evaluation, target_name=jobs[0].target_names[0])
    print(evaluation.to_json() if as_json else evaluation.table())
    write_outputs({plot: partial(write_image, evaluation.plot), report: evaluation.report})


def _parse_label_counts(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise Error(f"--label-counts takes integers, such as 20,50,100, got {text!r}") from None


def _name_specs(paths: Sequence[Path]) -> list[str]:
    """Return each file's stem or, if two stems are equal, its path."""
    if repeated := [path for path in paths if paths.count(path) > 1]:
        raise Error(f"the spec {repeated[0]} is given twice")
    stems = [path.stem for path in paths]
    return stems if len(set(stems)) == len(stems) else list(map(str, paths))


def _load_jobs(paths: Sequence[Path], options: DataOptions, constraints: Path | None) -> Iterator[Job]:
    """Give each spec the `--set` inputs that it uses. One that no spec uses goes to the first, which rejects it."""
    used_names = list(map(find_used_names, paths))
    names = {setting: setting.partition("=")[0].strip() for setting in options.settings or ()}
    unused_names = set(names.values()).difference(*used_names)
    table = None
    for path, own_names in zip(paths, used_names, strict=True):
        settings = [setting for setting, name in names.items() if name in own_names | unused_names]
        job = load_job(path, replace(options, settings=settings), constraints, table)
        table = job.table
        yield job


@contextmanager
def _use_scheduler(address: str | None) -> Iterator[None]:
    if address is None:
        yield
        return
    from joblib import parallel_config

    from regdsl.cli.cluster import connect_client

    with connect_client(address), parallel_config(backend="dask"):
        yield
