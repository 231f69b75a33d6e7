"""`regdsl query`: active learning through spreadsheets, or at a terminal."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from regdsl.api.active.learner import ActiveLearner
from regdsl.api.active.scoring import STRATEGIES
from regdsl.api.fitting import limit_resources
from regdsl.cli.columns import select_columns
from regdsl.cli.labeling import load_labels
from regdsl.cli.loading import Job, load_job
from regdsl.cli.options import Answers, Classes, Constraints, DataOptions, JobCount, SpecPath, TimeLimit
from regdsl.cli.outputs import check_outputs, get_file_identity
from regdsl.cli.settings import list_spec_files
from regdsl.common.errors import Error, ignore_data_warnings
from regdsl.common.escaping import escape_control_characters
from regdsl.data.frames import Columns, Encoded
from regdsl.io.answers import (
    ANSWER,
    LABEL,
    ROW,
    append_answer,
    check_replaceable,
    has_content,
    list_sheets,
    lock_sheet,
    parse_answer,
    parse_class_answer,
)
from regdsl.io.options import list_mentioned_names
from regdsl.io.spreadsheet import write_csv
from regdsl.reporting.tables import format_estimate

_ANSWER_SPELLINGS = {True: "yes", False: "no", None: "skip"}

type _ResourceLimit = Callable[[], AbstractContextManager[None]]


def query(
    spec: SpecPath,
    options: DataOptions,
    count: Annotated[int, Option("-n", "--count", min=1, metavar="N", help="How many questions to ask.")] = 20,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="CSV", help="The sheet to write; otherwise standard output.")
    ] = None,
    answers: Answers = None,
    classes: Classes = None,
    constraints: Constraints = None,
    strategy: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(STRATEGIES)}.")] = "auto",
    show: Annotated[
        list[str] | None, Option(metavar="COLS", help="Columns to show with a question; otherwise the documents.")
    ] = None,
    interactive: Annotated[bool, Option("--interactive", help="Ask here, and add each answer to -o at once.")] = False,
    labels: Annotated[
        Path | None, Option(metavar="CSV", help="Write the labels known so far, with all that they imply.")
    ] = None,
    score: Annotated[bool, Option(help="Print the cross-validated score on the rows labeled so far.")] = True,
    n_jobs: JobCount = None,
    time_limit: TimeLimit = None,
) -> None:
    """Choose the labels that are most worth asking for."""
    if options.offset or options.exposure:
        raise Error("query takes no --offset or --exposure")
    sheets = list_sheets(answers or ())
    if interactive and output is None:
        if not answers or answers[-1].is_dir():
            raise Error("--interactive needs a file to keep the answers in; name one with -o")
        output = sheets[-1]
    input_paths = [*list_spec_files(spec, options.settings), options.data, constraints]
    check_outputs([output, labels], input_paths)
    check_outputs([labels], sheets)
    if labels and any(path.is_dir() and path.samefile(labels.resolve().parent) for path in answers or ()):
        raise Error(f"--labels {labels} would be read as a sheet next time; write it outside the --answers directory")
    other_sheets = [sheet for sheet in sheets if not output or get_file_identity(sheet) != get_file_identity(output)]
    if not interactive and other_sheets != sheets:
        raise Error(f"{output} is given to --answers too, so it is not replaced; write the questions to a new file")
    limit = partial(limit_resources, n_jobs, time_limit)
    with lock_sheet(output):
        job = load_job(spec, options, constraints)
        layout = _SheetLayout(job, show or ())
        if interactive and output is not None:
            sheets = [*other_sheets, output] if has_content(output) else other_sheets
            learner = _create_learner(job, sheets, classes, strategy)
            _ask_interactively(learner, layout, count, output, limit)
        else:
            if output is not None:
                check_replaceable(output, layout.header, layout.encoding)
            learner = _create_learner(job, sheets, classes, strategy)
            _write_questions(learner, layout, count, output, limit)
    if labels is not None:
        layout.write_labels(labels, learner)
    if score:
        with limit():
            _print_score(learner)


class _SheetLayout:
    """The columns of a sheet: the question, its answer, and the data that a person needs to see of the row."""

    def __init__(self, job: Job, shown_columns: Sequence[str]) -> None:
        self.id_name = job.options.id or ROW
        self.encoding = job.options.encoding
        self._row_ids = job.row_ids
        if self.id_name.casefold() in (LABEL, ANSWER):
            raise Error(f"--id cannot be {self.id_name!r}, as a sheet of questions has such a column itself")
        _check_distinct_ids(self._row_ids)
        reserved_names = (ROW, LABEL, ANSWER, self.id_name.casefold())
        table = job.table.match_names(
            list_mentioned_names([self.id_name, *shown_columns] if job.options.id else shown_columns)
        )
        self.shown_cells = {
            f"{name} (data)" if name.casefold() in reserved_names else name: table.to_text(name).to_array()
            for name in select_columns(table, shown_columns) or job.columns.vocabularies
            if name != job.options.id
        }
        self.header = [self.id_name, LABEL, ANSWER, *self.shown_cells]

    def create_line(self, row: int, label: str) -> dict[str, str]:
        shown = {name: cells[row] or "" for name, cells in self.shown_cells.items()}
        return {self.id_name: self._row_ids[row], LABEL: label, ANSWER: "", **shown}

    def write_labels(self, path: Path, learner: ActiveLearner) -> None:
        """Write a line for each row of the data, with 1, 0 or nothing under each label."""
        Y = learner.Y
        columns = {self.id_name: np.array(self._row_ids, dtype=object)}
        if (column := learner.class_column) is not None:
            columns[column.name] = column.decode(Y)
        cells = np.array([0, 1, None], dtype=object)[np.nan_to_num(Y, nan=2).astype(np.intp)]
        write_csv(path, [*columns, *learner.labels], [*columns.values(), *cells.T], self.encoding)


def _check_distinct_ids(row_ids: Sequence[str]) -> None:
    counts = Counter(row_ids)
    ((most_common_id, row_count),) = counts.most_common(1)
    if row_count > 1 or "" in counts:
        cause = "it is empty in some" if "" in counts else f"{most_common_id!r} occurs in {row_count}"
        raise Error(f"answers find their rows by --id, so it must differ in every row, but {cause}")


def _create_learner(job: Job, sheets: Sequence[Path], classes: Sequence[str] | None, strategy: str) -> ActiveLearner:
    """Return a learner that knows the answers and the pending questions of `sheets`."""
    labels = load_labels(job, sheets, classes)
    Y = Encoded(labels.initial, Columns(labels.names))
    learner = ActiveLearner(job.spec, job.X, Y, strategy=strategy, classes=labels.class_column, **job.per_row)
    for answer in sorted(labels.answers, key=lambda answer: not answer.is_pending):
        name = None if answer.label is None else labels.names[answer.label]
        label, value = (job.target_names[0], name) if answer.asks_class else (name, answer.value)
        try:
            if answer.is_pending:
                learner.expect(answer.row, label)
            else:
                learner.tell(answer.row, label, value)
        except Error as error:
            raise Error(f"{answer.location}: {error}") from None
    return learner


def _print_score(learner: ActiveLearner) -> None:
    is_known = ~np.isnan(learner.Y)
    if not (row_count := np.count_nonzero(is_known.all(axis=1) if learner.class_column else is_known.any(axis=1))):
        return
    try:
        with ignore_data_warnings():  # early on, most labels have one class only
            evaluation = learner.evaluate()
    except Error as error:
        message = f"No score yet on {row_count:,} labeled rows: {error}."
    else:
        estimate = format_estimate(evaluation.get_score("spec"))
        message = f"Cross-validated {evaluation.metric} on {row_count:,} labeled rows: {estimate}."
    print(escape_control_characters(message), file=sys.stderr)


def _write_questions(
    learner: ActiveLearner, layout: _SheetLayout, count: int, output: Path | None, limit: _ResourceLimit
) -> None:
    with limit():
        lines = [layout.create_line(row, str(label)) for row, label in learner.ask(count)]
    if output is not None:  # someone may have saved an answer during the fit
        check_replaceable(output, layout.header, layout.encoding)
    write_csv(output, layout.header, [[line[name] for line in lines] for name in layout.header], layout.encoding)
    if not lines:
        print("No question is left: every label is known, skipped or waiting for its answer.", file=sys.stderr)
    elif output is not None:
        print(f"Wrote {len(lines)} questions to {output}. Pass it to --answers from now on.", file=sys.stderr)
    if lines and learner.class_column is not None:
        print(escape_control_characters(f"Answer with {_describe_answers(learner)}, or skip."), file=sys.stderr)


def _describe_answers(learner: ActiveLearner) -> str:
    return "y or n" if (column := learner.class_column) is None else f"a class ({column.format_classes()})"


def _ask_interactively(
    learner: ActiveLearner, layout: _SheetLayout, count: int, output: Path, limit: _ResourceLimit
) -> None:
    choices = escape_control_characters(_describe_answers(learner))
    print(f"Answer {choices}, s to skip, or q to stop. Each answer goes into {output} at once.")
    for number in range(1, count + 1):
        with limit():
            questions = learner.ask(1)
        if not questions:
            print("No question is left.")
            return
        ((row, label),) = questions
        line = layout.create_line(row, str(label))
        print(f"\n[{number}/{count}]")
        for name in (layout.id_name, *layout.shown_cells):
            print(escape_control_characters(f"{name}: {line[name]}"))
        if (answer := _prompt_for_answer(learner, row, str(label))) is None:
            return
        append_answer(output, line | {ANSWER: answer}, layout.encoding)


def _prompt_for_answer(learner: ActiveLearner, row: int, label: str) -> str | None:
    """Prompt until the learner accepts an answer, and return its standard spelling, or None to quit."""
    column = learner.class_column
    while True:
        try:
            text = input(f"{escape_control_characters(label)}? [{'class' if column else 'y/n'}/s/q] ").strip()
        except EOFError:
            return None
        if text.lower() in ("q", "quit") and (column is None or column.find_label_index(text) is None):
            return None
        try:
            if column is None:
                learner.tell(row, label, value := parse_answer(text))
                return _ANSWER_SPELLINGS[value]
            index = parse_class_answer(text, column)
            learner.tell(row, label, name := None if index is None else str(column.labels[index]))
            return name or "?"  # a class may be named "skip"
        except Error as error:
            print(escape_control_characters(str(error)))
