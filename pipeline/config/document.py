"""A job's document: its YAML, with overrides applied and paths made absolute."""

import contextlib
import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from pipeline.config.settings import RECORDS
from pipeline.errors import InputError
from pipeline.readers.registry import SOURCES
from pipeline.storage import files, updates

JobLike = str | os.PathLike | Mapping[str, Any]  # a job file, or its content

_PATH_SETTING = re.compile(
    r"metadata|concepts|labels|truth|reviewed|splits|vocabulary|youtube_ids|model|output"
    r"|fcvid\.(split|labels)|adapt\.source(_output)?|features\.\w+\.weights"
)
_MODEL_SETTING = re.compile(r"matcher\.model|features\.\w+(\.encoder|\.embeddings)?")  # a name or a directory
_MAX_BYTES = 2_000_000
_MAX_NODES = 100_000
_MAX_DEPTH = 20


class _Loader(yaml.SafeLoader):
    """Rejects a repeated key, of which PyYAML would silently keep the last, and a document over the limits."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth = 0
        self._node_count = 0  # with aliases expanded
        self._subtree_sizes: dict[int, int] = {}  # by the id of each finished node

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        count_before = self._node_count
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {_MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias of an unfinished node refers to its own ancestor, and so expands without end.
        self._node_count += self._subtree_sizes.get(id(node), _MAX_NODES) if is_alias else 1
        self._subtree_sizes[id(node)] = self._node_count - count_before
        if self._node_count > _MAX_NODES:
            raise yaml.YAMLError(f"it has more than {_MAX_NODES:,} values, with aliases expanded")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = set()
        for name in (name for name, _ in node.value if isinstance(name, yaml.ScalarNode)):
            if name.value in keys:
                raise yaml.MarkedYAMLError(problem=f"the key '{name.value}' is repeated", problem_mark=name.start_mark)
            keys.add(name.value)
        return super().construct_mapping(node, deep)


def _is_path(setting: str) -> bool:
    return setting in SOURCES or bool(_PATH_SETTING.fullmatch(setting))


def _resolve_script(text: str, directory: str) -> str | None:
    """Return `file.py:function` with an absolute path, if `text` names a user's encoder file in `directory`."""
    module, colon, function = text.rpartition(":")
    script = os.path.join(directory, module.removesuffix(".py") + ".py")
    return f"{os.path.abspath(script)}:{function}" if colon and os.path.isfile(script) else None


def _resolve_paths(setting: str, value: Any, directory: str) -> Any:
    """Return `value` with its paths made absolute. Relative ones start from `directory`."""
    if isinstance(value, dict):
        return {key: _resolve_paths(f"{setting}.{key}".lstrip("."), item, directory) for key, item in value.items()}
    if isinstance(value, list) and setting in SOURCES:
        locations = [_resolve_paths(setting, item, directory) for item in value]
        return locations[0] if len(locations) == 1 else locations
    if not _is_path(setting) and not _MODEL_SETTING.fullmatch(setting):
        return value
    if isinstance(value, bool) or not isinstance(value, str | int) or (setting, value) == ("truth", RECORDS):
        return value
    text = str(value)
    if files.is_uri(text):
        if files.redact_credentials(text) != text:
            raise InputError(
                f"{setting} holds credentials in its URI. Set them in the environment (AWS_ACCESS_KEY_ID...)."
            )
        return text
    path = os.path.abspath(os.path.join(directory, os.path.expanduser(text)))
    if _is_path(setting) or os.path.isfile(os.path.join(path, "config.json")):
        return path
    return _resolve_script(text, directory) or value


def _apply_override(document: dict[str, Any], override: str) -> None:
    setting, equals, text = override.partition("=")
    if not equals or not setting:
        raise InputError(f"'{files.redact_credentials(override)}' is not of the form KEY=VALUE.")
    try:
        is_list = setting in (*SOURCES, "concepts") and re.fullmatch(r"\[.*,.*\]", text)
        value = text if _is_path(setting) and text not in ("", "null") and not is_list else yaml.load(text, _Loader)
    except yaml.YAMLError:
        raise InputError(f"The value of {setting} is not valid YAML: {files.redact_credentials(text)}") from None
    *sections, key = setting.split(".")
    for section in sections:
        if not isinstance(document.get(section), dict):
            document[section] = {"encoder": document[section]} if isinstance(document.get(section), str) else {}
        document = document[section]
    document[key] = _resolve_paths(setting, value, os.getcwd())


def _read_job_file(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise InputError(f"{path} is over {_MAX_BYTES:,} bytes. Move a long list of concepts to its own file.")
        document = yaml.load(io.BytesIO(content), _Loader)  # for plain bytes, an error would quote the line
    except OSError as error:
        raise InputError(f"The job file {path} cannot be read: {error.strerror}. `webly init` writes one.") from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).split())
        raise InputError(files.redact_credentials(f"{path} is not valid YAML: {problem}")) from None
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a job file: expected lines such as 'videos: clips/'.")
    return document


def _to_yaml_types(value: Any) -> Any:
    """Return a deep copy of `value` that has only the types that YAML parses."""
    if isinstance(value, Mapping):
        return {name: _to_yaml_types(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_yaml_types, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def get_job_directory(job: JobLike) -> str:
    """Return the directory that the job's paths are relative to."""
    return os.getcwd() if isinstance(job, Mapping) else os.path.dirname(os.path.abspath(job))


def read_document(job: JobLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Return the job's document with `overrides` applied and absolute paths, but without defaults."""
    document = _to_yaml_types(job) if isinstance(job, Mapping) else _read_job_file(os.fspath(job))
    document = _resolve_paths("", {"output": "out"} | document, get_job_directory(job))
    for override in overrides:
        _apply_override(document, override)
    return document


def list_locations(document: dict[Any, Any], prefix: str = "") -> dict[str, str]:
    """Return every path and URI in a job's document, by setting."""
    locations: dict[str, str] = {}
    for name, value in document.items():
        if isinstance(value, dict):
            locations |= list_locations(value, f"{prefix}{name}.")
        elif isinstance(value, list) and name in SOURCES:
            locations |= list_locations(dict(enumerate(value)), f"{prefix}{name}.")
        elif isinstance(value, str) and (files.is_uri(value) or os.path.isabs(value)):
            locations[f"{prefix}{name}"] = value
    return locations


def list_sibling_locations(job_file: str | os.PathLike, setting: str) -> list[str]:
    """Return the path that each other job file in the same directory has for `setting`."""
    path = Path(job_file).absolute()
    values = []
    for sibling in sorted(path.parent.glob("*.y*ml")):
        with contextlib.suppress(InputError):
            document = read_document(sibling) if sibling != path else {}
            if document.keys() & {*SOURCES, "metadata"} and isinstance(document.get(setting), str):
                values.append(document[setting])
    return values


def append_job_setting(job: str, setting: str, location: str) -> bool:
    """Append a line to a job file. Return False if it has `setting`, is not writable, or would parse differently."""
    value = location if files.is_uri(location) else os.path.relpath(location, os.path.dirname(job))
    old = files.read(job)
    new = old + b"\n" * (not old.endswith(b"\n")) + yaml.safe_dump({setting: value}, allow_unicode=True).encode()
    with contextlib.suppress(OSError, yaml.YAMLError):
        document = yaml.safe_load(old)
        if setting not in document and yaml.safe_load(new) == document | {setting: value}:
            updates.update_file(job, old, new)
            return True
    return False
