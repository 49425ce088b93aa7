"""Nested training state as one safetensors file, so that a checkpoint is atomic and holds nothing pickled."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from pipeline.storage import files

_FILE_NAME = "state.safetensors"


def encode_state(state: Any, types: Mapping[str, type] = {}) -> bytes:
    """Serialize JSON values, tensors, arrays, slices and dataclasses. A tensor that occurs twice is stored once."""
    tensors: dict[str, torch.Tensor] = {}
    names: dict[int, str] = {}
    type_names = {record_type: name for name, record_type in types.items()}

    def encode_value(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            name = names.setdefault(id(value), str(len(names)))
            if name not in tensors:
                tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.require(value, None, "W"))
                tensors[name] = tensor.cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor" if isinstance(value, torch.Tensor) else "array": name}
        if isinstance(value, dict):
            return {"items": [[key, encode_value(item)] for key, item in value.items()]}
        if isinstance(value, slice):
            return {"type": "slice", "fields": [value.start, value.stop]}
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return {"type": type_names[type(value)], "fields": encode_value(fields)}
        return [encode_value(item) for item in value] if isinstance(value, list | tuple) else value

    tree = json.dumps(encode_value(state)).encode()
    return safetensors.torch.save(tensors | {"tree": torch.tensor(list(tree), dtype=torch.uint8)})


def decode_state(content: bytes, types: Mapping[str, type] = {}, device: torch.device | str = "cpu") -> Any:
    """Return what `encode_state` was given, with its tensors on `device`. `types` has its dataclasses by name."""
    tensors = safetensors.torch.load(content)
    constructors = {"slice": slice, **types}
    get_tensor = functools.cache(lambda name: tensors[name].to(device))

    def decode_value(value: Any) -> Any:
        if isinstance(value, list):
            return [decode_value(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "items" in value:
            return {key: decode_value(item) for key, item in value["items"]}
        if "type" in value:
            return constructors[value["type"]](*decode_value(value["fields"]))
        return get_tensor(value["tensor"]) if "tensor" in value else tensors[value["array"]].numpy()

    return decode_value(json.loads(tensors["tree"].numpy().tobytes()))


def save_state(directory: str, state: dict[str, Any]) -> None:
    files.write(files.join(directory, _FILE_NAME), encode_state(state))


def load_state(directory: str) -> dict[str, Any] | None:
    """Return the state that `save_state` wrote to `directory`, or None if it is absent or corrupt."""
    try:
        return decode_state(files.read(files.join(directory, _FILE_NAME)))
    except FileNotFoundError, safetensors.SafetensorError:
        return None
