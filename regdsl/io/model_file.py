"""Model files: a zip archive of one JSON document and plain arrays. Reading one runs no code from the file."""

import dataclasses
import json
import sys
import zipfile
from collections.abc import Callable, Iterable
from datetime import date, datetime
from functools import cache, partial
from os import PathLike
from types import SimpleNamespace
from typing import Any, get_type_hints

import numpy as np
import scipy.sparse as sp

from regdsl.common.atomic import open_atomic
from regdsl.common.errors import Error
from regdsl.common.predicates import is_graph
from regdsl.common.records import RECORD_TYPES

FORMAT_VERSION = 2
_DOCUMENT_NAME = "model.json"

# Raises an exception if a decoded model is inconsistent.
type Validator = Callable[[Any], None]


class _NewerFormatError(Error):
    """The file is valid, but this version of regdsl cannot read it."""


def write_model(model: object, path: str | PathLike[str], validate: Validator | None = None) -> None:
    """Write `model` atomically, unless `read_model` with the same `validate` would reject the file."""
    arrays: list[np.ndarray] = []
    encoded = _encode(model, arrays)
    try:
        _decode_model(encoded, arrays.__getitem__, validate)
    except ValueError as error:
        raise Error(f"cannot save this model, because the file would not load: {error}") from None
    document = json.dumps({"format": "regdsl", "version": FORMAT_VERSION, "model": encoded})
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_DOCUMENT_NAME, document)
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_model(path: str | PathLike[str], validate: Validator | None = None) -> object:
    """Return the object that `write_model` wrote. An exception from `validate` marks the file as damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            document = _read_document(archive, path)
            return _decode_model(document["model"], cache(partial(_read_array, archive)), validate)
    except _NewerFormatError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # a damaged file can cause any exception
        raise Error(f"{path} is not a regdsl model file, or it is damaged ({error})") from None


def _read_document(archive: zipfile.ZipFile, path: str | PathLike[str]) -> Any:
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise ValueError("a member is compressed")  # so its size is unbounded
    document = json.loads(archive.read(_DOCUMENT_NAME))
    version = document["version"]
    if document["format"] != "regdsl" or version < 1:
        raise ValueError("unknown format")
    if version > FORMAT_VERSION:
        raise _NewerFormatError(
            f"{path} has format {version}, from a newer regdsl; this one reads up to {FORMAT_VERSION}"
        )
    return document


def _read_array(archive: zipfile.ZipFile, index: int) -> np.ndarray:
    with archive.open(f"{index}.npy") as member:
        array: np.ndarray = np.lib.format.read_array(member, allow_pickle=False)
        member.read()  # reaching the end verifies the checksum
    return array


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return `value` as JSON data. Arrays are appended to `arrays` and replaced by their index."""

    def encode_items(items: Iterable[Any]) -> list[Any]:
        return [_encode(item, arrays) for item in items]

    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, date):
        return {"datetime" if isinstance(value, datetime) else "date": [value.isoformat()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": encode_items(value)}
    if isinstance(value, dict):
        return {"dict": [encode_items(item) for item in value.items()]}
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return {"objects": encode_items([value.shape, *value.flat])}
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if sp.issparse(value):
        value = sp.csr_array(value)
        return {"sparse": encode_items([value.data, value.indices, value.indptr, value.shape])}
    if is_graph(value):
        nodes = list(value.nodes(data=True))
        edges = list(value.edges(data=True))
        return {"graph": encode_items([value.is_directed(), nodes, edges, value.graph])}
    for name, record_type in RECORD_TYPES.items():
        if type(value) is record_type.cls:
            fields = {field.name: _encode(getattr(value, field.name), arrays) for field in dataclasses.fields(value)}
            return {"record": [name, fields]}
    raise Error(f"this model holds a {type(value).__name__}, and a model file can hold only arrays and JSON")


def _decode_model(node: Any, get_array: Callable[[int], np.ndarray], validate: Validator | None) -> Any:
    model = _decode(node, get_array)
    if validate is not None:
        validate(model)
    return model


def _decode(node: Any, get_array: Callable[[int], np.ndarray]) -> Any:
    if isinstance(node, bool | int | float | str | None):
        return node
    ((tag, body),) = node.items()
    if tag == "array":
        return get_array(int(body))
    if tag == "record":
        name, fields = body
        return _create_record(name, {field: _decode(value, get_array) for field, value in fields.items()})
    if tag == "dict":
        return {_decode(key, get_array): _decode(value, get_array) for key, value in body}
    return _CONSTRUCTORS[tag]([_decode(item, get_array) for item in body])


def _create_record(name: str, fields: dict[str, Any]) -> Any:
    """Return a stored dataclass whose fields match their annotations."""
    from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

    if name not in RECORD_TYPES:
        raise ValueError(f"unknown record type {name!r}")
    record = RECORD_TYPES[name].create_record(fields)
    cls: type = type(record)
    for field, annotation in _resolve_annotations(cls).items():
        try:
            check_type(getattr(record, field), annotation, collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS)
        except TypeCheckError as error:
            raise ValueError(f"{cls.__name__}.{field}: {error}") from None
    return record


@cache
def _resolve_annotations(cls: type) -> dict[str, Any]:
    """Return the type of each field, except those that name a type imported under `TYPE_CHECKING`."""
    annotations: dict[str, Any] = {}
    for field in dataclasses.fields(cls):
        holder = SimpleNamespace(__annotations__={field.name: field.type})
        try:
            annotations |= get_type_hints(holder, vars(sys.modules[cls.__module__]))
        except NameError:
            continue
    return annotations


def _create_sparse_array(parts: list[Any]) -> Any:
    data, indices, indptr, shape = parts
    matrix = sp.csr_array((data, indices, indptr), shape=shape)
    matrix.check_format(full_check=True)
    return matrix


def _create_graph(parts: list[Any]) -> Any:
    import networkx as nx

    is_directed, nodes, edges, attributes = parts
    graph: nx.Graph[Any] = nx.DiGraph() if is_directed else nx.Graph()
    graph.update(nodes=nodes, edges=edges)
    graph.graph.update(attributes)
    return graph


_CONSTRUCTORS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "date": lambda parts: date.fromisoformat(*parts),
    "datetime": lambda parts: datetime.fromisoformat(*parts),
    "objects": lambda parts: np.fromiter(parts[1:], dtype=object).reshape(parts[0]),
    "sparse": _create_sparse_array,
    "graph": _create_graph,
}
