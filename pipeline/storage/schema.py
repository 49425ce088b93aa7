"""Conversion between dataclasses and the records that outputs store, whose names never change."""

import dataclasses
from collections.abc import Mapping
from typing import Any


def stored_field(stored_name: str, default: Any = dataclasses.MISSING) -> Any:
    """Declare a dataclass field that is stored as `stored_name`, whatever its name in Python."""
    metadata = {"stored_name": stored_name}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def get_stored_names(record_type: Any) -> dict[str, str]:
    """Return each field's stored name by its Python name. Every field has to be a `stored_field`."""
    return {field.name: field.metadata["stored_name"] for field in dataclasses.fields(record_type)}


def dump_record(record: Any) -> dict[str, Any]:
    return {stored_name: getattr(record, name) for name, stored_name in get_stored_names(record).items()}


def load_record[Record](record_type: type[Record], stored: Mapping[str, Any]) -> Record:
    """Return the record that `dump_record` gave. A field that `stored` lacks takes its default."""
    stored_names = get_stored_names(record_type)
    return record_type(**{name: stored[key] for name, key in stored_names.items() if key in stored})
