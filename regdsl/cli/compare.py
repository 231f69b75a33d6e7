"""`regdsl compare`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import regdsl
from regdsl.cli.loading import load_job
from regdsl.cli.options import AsJson, DataOptions, JobCount, SpecPath
from regdsl.cli.outputs import check_image_path, check_outputs, write_image, write_outputs
from regdsl.cli.settings import list_spec_files


def compare(
    spec: SpecPath,
    options: DataOptions,
    solvers: Annotated[
        list[str] | None, typer.Option("--solver", "--solvers", metavar="NAMES", help="Only these, as a,b,c.")
    ] = None,
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", help="For each solve.")] = 30.0,
    tol: Annotated[float, typer.Option(help="The relative gap to reach.")] = 1e-6,
    n_jobs: JobCount = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="IMAGE", help="Plot error against time: png, svg or pdf.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Solve one problem with every solver that applies, side by side."""
    check_image_path(plot)
    check_outputs([plot], [*list_spec_files(spec, options.settings), options.data])
    names = [name.strip() for listed in solvers for name in listed.split(",")] if solvers else None
    job = load_job(spec, options)
    comparison = regdsl.compare(job.spec, job.X, job.y, names, time_limit, tol=tol, n_jobs=n_jobs, **job.per_row)
    typer.echo(comparison.to_json() if as_json else comparison.table())
    write_outputs({plot: partial(write_image, comparison.plot)})
