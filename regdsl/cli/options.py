"""The arguments and options that commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from regdsl.common.errors import Error
from regdsl.io.options import ReadOptions


def _create_option(flag: str, metavar: str, description: str) -> Any:
    return Option(flag, metavar=metavar, help=description, show_default=False)


SpecPath = Annotated[Path, Argument(metavar="SPEC", help="A .reg file.", show_default=False)]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A file from `fit -o`.", show_default=False)]
DataPath = Annotated[
    Path, Argument(metavar="DATA", help="CSV, TSV, xlsx, Parquet, npz, svmlight or ARFF.", show_default=False)
]
Settings = Annotated[
    list[str] | None, _create_option("--set", "NAME=VALUE", "An input of the spec: a number, a list or a file.")
]
Encoding = Annotated[str, _create_option("--encoding", "NAME", "The encoding of text files, if it is not UTF-8.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Constraints = Annotated[
    Path | None, Option(metavar="CSV", help="Rules as edges: source, target and optionally kind and probability.")
]
Answers = Annotated[
    list[Path] | None, Option(metavar="PATH", help="A sheet from `query`, or a directory of them. Repeatable.")
]
Classes = Annotated[list[str] | None, Option(metavar="A,B,C", help="The classes that answers may name.")]
Solver = Annotated[str, Option(metavar="NAME", help="auto, native, cvxpy or one solver's name.")]
Tolerance = Annotated[float, Option(metavar="GAP", help="The relative gap to reach.")]
JobCount = Annotated[
    int | None, Option("--n-jobs", metavar="N", help="The folds to fit in parallel; by default one per core.")
]
TimeLimit = Annotated[float | None, Option(metavar="SECONDS", help="Stop here, and keep the best model so far.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="The Dask scheduler for a directory of Parquet files.")
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether the first row names the columns, if ambiguous.", show_default=False),
]
IndexBase = Annotated[
    int | None, Option("--index-base", metavar="0|1", min=0, max=1, help="The first svmlight index, if ambiguous.")
]


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """A data file, and the role of each of its columns."""

    data: DataPath
    target: Annotated[list[str] | None, _create_option("--target", "COLS", "What to predict: y, a,b,c or a:c.")] = None
    task: Annotated[str | None, _create_option("--task", "COL", "Each row's task.")] = None
    group: Annotated[str | None, _create_option("--group", "COL", "Rows of one value share a fold.")] = None
    weight: Annotated[str | None, _create_option("--weight", "COL", "Each row's weight.")] = None
    offset: Annotated[str | None, _create_option("--offset", "COL", "Added to each row's linear prediction.")] = None
    exposure: Annotated[
        str | None, _create_option("--exposure", "COL", "Each row's time at risk or size; its logarithm is the offset.")
    ] = None
    id: Annotated[str | None, _create_option("--id", "COL", "Each row's name, echoed in outputs.")] = None
    drop: Annotated[list[str] | None, _create_option("--drop", "COLS", "Columns to leave out.")] = None
    features: Annotated[list[str] | None, _create_option("--features", "COLS", "The only features.")] = None
    text: Annotated[list[str] | None, _create_option("--text", "COLS", "Documents, to encode as tf-idf.")] = None
    category: Annotated[list[str] | None, _create_option("--category", "COLS", "Declares columns categorical.")] = None
    decimal: Annotated[str | None, _create_option("--decimal", "MARK", "The decimal mark, if ambiguous.")] = None
    header: Header = None
    index_base: IndexBase = None
    encoding: Encoding = "utf-8"
    settings: Settings = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise Error(f"--decimal is . or , but got {self.decimal!r}")
        check_encoding(self.encoding)

    @property
    def role_names(self) -> list[str]:
        """The columns of `--task`, `--group`, `--weight`, `--offset`, `--exposure` and `--id`."""
        return list(filter(None, (self.task, self.group, self.weight, self.offset, self.exposure, self.id)))

    @property
    def read_options(self) -> ReadOptions:
        key_names = filter(None, (self.id, self.task, self.group))
        return ReadOptions(
            expected_columns=[*self.role_names, *(self.features or ())],
            text_columns=[*key_names, *(self.text or ()), *(self.category or ()), *(self.drop or ())],
            label_columns=self.target or (),
            encoding=self.encoding,
            decimal_mark=self.decimal,
            has_header=self.header,
            index_base=self.index_base,
        )

    @property
    def input_read_options(self) -> ReadOptions:
        """The options for a matrix that the spec takes as an input."""
        return ReadOptions(encoding=self.encoding, decimal_mark=self.decimal)


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError:
        raise Error(f"--encoding takes a name such as cp1252 or utf-16, but got {encoding!r}") from None


def expand_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `DataOptions` in place of the command's parameter `options`, if it has one."""
    signature = inspect.signature(command, eval_str=True)
    if "options" not in signature.parameters:
        return command
    shared_parameters = inspect.signature(DataOptions).parameters.values()
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for own_parameter in signature.parameters.values()
        for parameter in (shared_parameters if own_parameter.name == "options" else [own_parameter])
    ]

    @wraps(command)
    def run_command(**values: Any) -> None:
        options = DataOptions(**{field.name: values.pop(field.name) for field in fields(DataOptions)})
        command(options=options, **values)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
