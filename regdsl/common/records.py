"""The registry of dataclasses that a model file may hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RecordType:
    """A stored dataclass, and the arguments of `stored` that migrate older files."""

    cls: type[Any]
    renamed: Mapping[str, str]
    absent: Mapping[str, Any]

    def create_record(self, fields: Mapping[str, Any]) -> Any:
        """Return an instance from the fields of a file of any format version."""
        current_fields = {self.renamed.get(name, name): value for name, value in fields.items()}
        return self.cls(**{**self.absent, **current_fields})


RECORD_TYPES: dict[str, RecordType] = {}


def stored[C: type](
    name: str, *, renamed: Mapping[str, str] | None = None, absent: Mapping[str, Any] | None = None
) -> Callable[[C], C]:
    """Let a model file hold a dataclass.

    Parameters
    ----------
    name : str
        The record's name in the file. It and the field names are part of the file format. A new field needs a default,
        which older files get.
    renamed : mapping of str to str, optional
        Old field name to current field name, such as ``{"rarity": "idf"}``, so that older files still load.
    absent : mapping of str to object, optional
        The value of a field in files that lack it, if that differs from the field's default.
    """

    def register(cls: C) -> C:
        RECORD_TYPES[name] = RecordType(cls, renamed or {}, absent or {})
        return cls

    return register
