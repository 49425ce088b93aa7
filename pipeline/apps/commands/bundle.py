"""Writes a model, its encoders' weights and a model card into one directory."""

import os
from pathlib import Path
from typing import Any

from pipeline.encoders.encoder import load_encoder
from pipeline.encoders.hub import collect_loaded_paths
from pipeline.encoders.spec import EncoderSpec
from pipeline.errors import InputError
from pipeline.features.extraction.inference import get_encoder_specs
from pipeline.models.model import DESCRIPTION_FILE, read_description
from pipeline.models.model_card import ABOUT_FILE, ONNX_USAGE, WEBLY_USAGE, render_model_card
from pipeline.models.portable import BUNDLED_WEIGHTS_DIRECTORY, load_portable_model, resolve_model_directory
from pipeline.models.thresholds import THRESHOLDS_FILE
from pipeline.storage import files, temp_files

_INCOMPLETE_MARKER = ".bundling"  # lists the files that an incomplete bundle may hold


def _find_pretrained_files(spec: EncoderSpec) -> dict[str, Path]:
    """Load an encoder and return what it downloads, including the text tower that `search` needs."""
    with collect_loaded_paths() as downloads:
        if encode_prompts := load_encoder(spec.settings).prompts:
            encode_prompts(["a video"])
    return downloads


def _list_visible_files(directory: str) -> list[str]:
    paths = files.list_files(directory)
    return [path for path in paths if not path.startswith(".") and not temp_files.is_temp_file(path)]


def _list_pretrained_copies(downloads: dict[str, Path]) -> dict[str, str]:
    """Return the location of each file in `downloads`, by its path in the bundle."""
    return {
        str(Path(BUNDLED_WEIGHTS_DIRECTORY, name, path)): str(root / path)
        for name, root in downloads.items()
        for path in (_list_visible_files(str(root)) if root.is_dir() else [""])
    }


def _check_target(target: str) -> None:
    """Raise InputError unless `target` is absent, empty, or left by an interrupted `bundle`."""
    paths = [path for path in files.list_files(target) if not temp_files.is_temp_file(path)]
    if files.stat(target) or (paths and _INCOMPLETE_MARKER not in paths):
        raise InputError(f"{target} already exists. Choose a new directory for the bundle.")


def _start_bundle(target: str, planned_paths: list[str]) -> None:
    """Delete what an interrupted `bundle` left, which may be of another model, and record `planned_paths`."""
    marker = files.join(target, _INCOMPLETE_MARKER)
    earlier_paths = set(files.read_json(marker) or ())
    for path in files.list_files(target):
        if path in earlier_paths:
            files.delete_file(files.join(target, path))
        elif temp_files.is_temp_file(path):
            files.remove_stale_temp_files(files.get_parent(files.join(target, path)))
    files.write_json(marker, planned_paths)


def _write_bundle(target: str, copies: dict[str, str], contents: dict[str, bytes]) -> None:
    """Write `contents`, and copy the locations in `copies`. Both are keyed by path in the bundle."""
    _start_bundle(target, [*copies, *contents])
    for path, content in contents.items():
        files.write(files.join(target, path), content)
    # The description is copied last, so that an incomplete bundle cannot be loaded.
    for path in sorted(copies.keys() - contents.keys(), key=lambda path: path == DESCRIPTION_FILE):
        files.copy_file(copies[path], files.join(target, path))
    files.delete_file(files.join(target, _INCOMPLETE_MARKER))


def _render_card(source: str, weight_names: dict[str, list[str]], usage: str) -> bytes:
    description = read_description(source)
    about = files.read_json(files.join(source, ABOUT_FILE)) or {}
    if about.get("weights") != description["weights"]:
        about = {}
    return render_model_card(description, about, weight_names, usage).encode()


def bundle(
    model: str | os.PathLike, folder: str | os.PathLike, trust_code: bool = False, onnx: bool = False
) -> dict[str, Any]:
    """Write a bundle into the directory `folder`. Return `folder`, its size in `bytes` and its `encoders`.

    With `onnx`, the encoders are ONNX graphs, and the bundle's `predict.py` runs them without webly or PyTorch.
    """
    source = resolve_model_directory(os.fspath(model))
    target = os.fspath(folder)
    if files.is_uri(target):
        raise InputError("A bundle must be a local directory, since encoders load from disk. Upload it afterwards.")
    if files.is_same_file(source, target):
        raise InputError(f"{target} is the model's directory. Choose a new directory for the bundle.")
    _check_target(target)
    loaded_model = load_portable_model(source, trust_code)
    specs = get_encoder_specs(loaded_model)
    copies = {path: files.join(source, path) for path in _list_visible_files(source)}
    if onnx:
        from pipeline.apps.onnx_bundle.contents import build_contents  # imports the exporter, which is slow

        contents, weight_names = build_contents(source, loaded_model, specs)
        copies = {path: copies[path] for path in (DESCRIPTION_FILE, ABOUT_FILE, THRESHOLDS_FILE) if path in copies}
    else:
        contents = {}
        downloads = {modality: _find_pretrained_files(spec) for modality, spec in specs.items()}
        weight_names = {modality: list(paths) for modality, paths in downloads.items()}
        for paths in downloads.values():
            copies |= _list_pretrained_copies(paths)
    contents["README.md"] = _render_card(source, weight_names, ONNX_USAGE if onnx else WEBLY_USAGE)
    _write_bundle(target, copies, contents)
    size = sum(stat.size for stat in files.list_files(target).values())
    return {"folder": target, "bytes": size, "encoders": [name for names in weight_names.values() for name in names]}
