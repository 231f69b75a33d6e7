"""Runs the independent fits of a resampling method."""

from collections.abc import Callable, Iterator, Sequence

from regdsl.common.errors import WarningRecord, collect_warnings, warn
from regdsl.common.parallel import map_parallel
from regdsl.common.progress import Progress


def run_jobs[R](description: str, jobs: Sequence[Callable[[], R]]) -> Iterator[R]:
    """Yield each job's result in order, under a progress bar. A warning that several jobs repeat is issued once."""
    issued: set[WarningRecord] = set()
    with Progress(description, len(jobs)) as progress:
        for result, records in map_parallel(_run_job, jobs):
            for record in records:
                if record not in issued:
                    issued.add(record)
                    warn(*record)
            progress.advance()
            yield result


def _run_job[R](job: Callable[[], R]) -> tuple[R, list[WarningRecord]]:
    with collect_warnings() as records:
        return job(), records
