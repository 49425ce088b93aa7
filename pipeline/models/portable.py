"""Self-contained model directories, which include custom encoders and weights. Their code runs only if trusted."""

import copy
import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from pipeline.errors import InputError, format_truncated_list
from pipeline.models.model import DESCRIPTION_FILE, Model, read_description
from pipeline.models.onnx_layout import is_onnx_bundle
from pipeline.models.thresholds import read_thresholds
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key

_ENCODERS_DIRECTORY = "encoders"
BUNDLED_WEIGHTS_DIRECTORY = f"{_ENCODERS_DIRECTORY}/published"  # in a bundle, the files that would be downloaded
_BUILT_IN_FRONT_END = re.compile(r"(pipeline\.encoders\.spectra:)?(waveform|whisper|vggish|pretrained)")


def _split_function(value: str) -> tuple[str, str]:
    """Return the path in a setting, and the `:function` suffix if it names a script."""
    match = re.fullmatch(r"(.*\.py)(:\w+)", value)
    return (match[1], match[2]) if match else (value, "")


def _copy_missing(source: str, target: str) -> None:
    """Copy a file or a directory tree, skipping hidden files and those that exist with the same size."""
    if files.is_directory(source):
        for name in files.list_files(source):
            if not name.startswith("."):
                _copy_missing(files.join(source, name), files.join(target, name))
        return
    source_stat = files.stat(source)
    target_stat = files.stat(target)
    if source_stat and (not target_stat or target_stat.size != source_stat.size):
        files.copy_file(source, target)


def pack_encoders(encoders: dict[str, Any], directory: str) -> dict[str, Any]:
    """Copy the files that `encoders` refer to into a model's directory, and return `encoders` with relative paths.

    A copy's path contains its encoder's key, which hashes the content, so an existing copy is up to date.
    """
    result = {}
    for name, origin in encoders.items():
        settings = dict(origin.get("settings", {}))
        for setting in ("encoder", "weights"):
            path, function = _split_function(settings.get(setting) or "")
            if os.path.isabs(path) or files.is_uri(path):
                relative_path = f"{_ENCODERS_DIRECTORY}/{origin['key']}/{setting}/{files.get_name(path)}"
                _copy_missing(path, files.join(directory, relative_path))
                settings[setting] = f"./{relative_path}{function}"
        result[name] = origin | {"settings": settings} if settings else origin
    return result


def remove_unused_encoders(encoders: dict[str, Any], directory: str) -> None:
    """Delete the encoder files of the previous models in `directory`."""
    used_keys = {origin["key"] for origin in encoders.values()}
    for path in files.list_files(files.join(directory, _ENCODERS_DIRECTORY)):
        match = re.match(r"([0-9a-f]{16})/(encoder|weights)/", path)
        if match and match[1] not in used_keys:
            files.delete_file(files.join(directory, _ENCODERS_DIRECTORY, path))


def resolve_encoder_paths(packed_encoders: dict[str, Any], directory: str) -> dict[str, Any]:
    """Return the result of `pack_encoders` with absolute paths to the files in `directory`."""
    root = directory if files.is_uri(directory) else os.path.abspath(directory)
    encoders = copy.deepcopy(packed_encoders)
    for origin in encoders.values():
        settings = origin.get("settings", {})
        for setting in ("encoder", "weights"):
            if (settings.get(setting) or "").startswith(f"./{_ENCODERS_DIRECTORY}/"):
                settings[setting] = files.join(root, settings[setting].removeprefix("./"))
    return encoders


def _read_encoders(directory: str) -> dict[str, Any]:
    """Return the origin of each modality of a saved model, with absolute paths to the files that it includes."""
    encoders = resolve_encoder_paths(read_description(directory)["encoders"], directory)
    for origin in encoders.values():
        settings = origin.get("settings", {})
        argument = origin.get("facts", {}).get("sampling", {}).get("argument") or ""
        if os.path.isabs(argument):  # a transformers directory, which also configures audio preprocessing
            origin["facts"]["sampling"]["argument"] = f"{settings['weights'] or settings['encoder']}@"
    return encoders


def _list_custom_code(encoders: dict[str, Any]) -> list[str]:
    """Return the scripts and import paths that extracting these features would execute."""
    references = []
    for origin in encoders.values():
        encoder = origin.get("settings", {}).get("encoder", "")
        if ":" in encoder:
            references.append(encoder)
        front_end = origin.get("facts", {}).get("sampling", {}).get("front_end")
        if front_end and not _BUILT_IN_FRONT_END.fullmatch(front_end):
            references.append(front_end)
    return references


def _get_trust_marker(directory: str, code: list[str]) -> Path:
    """Return the path of the file in the user's cache whose existence means that `code` in `directory` is trusted."""
    scripts = [path for path, function in map(_split_function, code) if function]
    contents = [files.compute_checksum(path) if files.stat(path) else None for path in scripts]
    location = directory if files.is_uri(directory) else os.path.realpath(directory)
    names = [files.get_name(reference) for reference in code]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "webly" / "trusted" / hash_to_key(location, names, contents)


def mark_trusted(directory: str) -> None:
    """Record that the model's code is trusted, because a job of this user wrote it."""
    if code := _list_custom_code(_read_encoders(directory)):
        marker = _get_trust_marker(directory, code)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def open_encoders(directory: str, trust_code: bool) -> dict[str, Any]:
    """Return a saved model's encoders, with `bundle_directory` in their settings. Untrusted code is refused."""
    if is_onnx_bundle(directory):
        raise InputError(f"{directory} is an ONNX bundle, which can only predict. Use the model that it was made from.")
    encoders = _read_encoders(directory)
    code = _list_custom_code(encoders)
    if code and not trust_code and not _get_trust_marker(directory, code).exists():
        raise InputError(
            f"The model in {directory} would run custom code: {format_truncated_list(dict.fromkeys(code))}. "
            "If you trust it, use --trust-code, or `trust_code: true` in a job."
        )
    bundle_directory = os.path.abspath(os.path.join(directory, BUNDLED_WEIGHTS_DIRECTORY))
    for encoder in encoders.values():
        if "settings" in encoder:
            encoder["settings"]["bundle_directory"] = bundle_directory if os.path.isdir(bundle_directory) else None
    return encoders


def resolve_model_directory(directory: str) -> str:
    """Return `OUTPUT/model` if `directory` is a job's output, else `directory`."""
    return files.join(directory, "model") if files.stat(files.join(directory, "model", DESCRIPTION_FILE)) else directory


def load_portable_model(directory: str, trust_code: bool) -> Model:
    directory = resolve_model_directory(directory)
    encoders = open_encoders(directory, trust_code)
    return dataclasses.replace(Model.load(directory), encoders=encoders, thresholds=read_thresholds(directory))
