"""Locating a model's files in a local directory, a bundle, or the Hugging Face cache, and downloading missing ones."""

import contextlib
import contextvars
import functools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from pipeline.errors import InputError, format_truncated_list
from pipeline.storage.hub.snapshots import LOGIN_HINT, limit_etag_timeout

Part = Literal["config", "weights", "tokenizer", "processor"]

# For each part of a model, the alternative sets of files that provide it, in order of preference.
_FILE_SETS: dict[Part, tuple[tuple[str, ...], ...]] = {
    "config": (("config.json",),),
    "weights": (
        ("model.safetensors",),
        ("model.safetensors.index.json",),
        ("pytorch_model.bin",),
        ("pytorch_model.bin.index.json",),
    ),
    "tokenizer": (
        ("tokenizer.json",),
        ("vocab.txt",),
        ("vocab.json", "merges.txt"),
        ("tokenizer.model",),
        ("spiece.model",),
        ("spm.model",),
        ("sentencepiece.bpe.model",),
    ),
    "processor": (("preprocessor_config.json",), ("processor_config.json",), ("video_preprocessor_config.json",)),
}
# These are downloaded before their part's required files, so the presence of those implies a complete download.
_OPTIONAL_FILES: dict[Part, tuple[str, ...]] = {
    "tokenizer": ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "processor": ("processor_config.json",),
}
_loaded_paths = contextvars.ContextVar[dict[str, Path]]("loaded_paths")


class UnavailableModelError(InputError):
    """A model's files are not on this node, and cannot be downloaded."""


@dataclass(frozen=True)
class Snapshot:
    directory: Path  # holds every file of the requested parts
    commit: str | None  # None for a local directory


def record_loaded_path(name: str, path: Path) -> None:
    """Record that an encoder has loaded `path`, and would look for it at the relative path `name` in a bundle."""
    _loaded_paths.get({})[name] = path


@contextlib.contextmanager
def collect_loaded_paths() -> Iterator[dict[str, Path]]:
    """Yield a dict that receives the arguments of each `record_loaded_path` call."""
    with _loaded_paths.set({}):
        yield _loaded_paths.get()


def _list_shards(path: Path) -> list[str]:
    """Return the file names in an index of sharded weights, or [] for any other file."""
    if not path.name.endswith(".index.json"):
        return []
    return sorted(set(json.loads(path.read_text())["weight_map"].values()))


def _has_file(directory: Path, name: str) -> bool:
    path = directory / name
    return path.is_file() and all((directory / shard).is_file() for shard in _list_shards(path))


def _has_part(directory: Path, part: Part) -> bool:
    return any(all(_has_file(directory, name) for name in file_set) for file_set in _FILE_SETS[part])


def list_weight_files(directory: Path) -> list[Path]:
    for (name,) in _FILE_SETS["weights"]:
        if _has_file(directory, name):
            return [directory / shard for shard in _list_shards(directory / name) or [name]]
    raise InputError(f"{directory} has no model.safetensors.")


def _is_part_cached(source: str, directory: Path, part: Part) -> bool:
    """Return whether `part` is complete. A tokenizer also needs its config (casing, special tokens), if any."""
    name = "tokenizer_config.json"
    if part == "tokenizer" and huggingface_hub.try_to_load_from_cache(source, name, revision=directory.name) is None:
        try:
            if any(file.path == name for file in huggingface_hub.get_cached_repo_tree(source, revision=directory.name)):
                return False
        except errors.CachedRepoTreeNotFoundError:
            return False
    return _has_part(directory, part)


class _TerminalProgressBar(tqdm):
    """A progress bar that is shown only on a terminal. By default, `snapshot_download` writes one into logs too."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"disable": None} | options)


def _download_parts(source: str, revision: str | None, parts: list[Part]) -> Path:
    """Download one file set per part. A model often has its weights in several formats, which a pattern would match."""
    limit_etag_timeout()
    download = functools.partial(huggingface_hub.snapshot_download, source, tqdm_class=_TerminalProgressBar)
    directory = Path(download(revision=revision, allow_patterns="config.json"))
    # Unlike `snapshot_download`, which falls back to an incomplete cache, this raises if the hub is unreachable.
    available = set(huggingface_hub.list_repo_files(source, revision=directory.name))

    def download_files(names: Iterable[str]) -> None:
        if missing := [name for name in names if name in available and not (directory / name).is_file()]:
            download(revision=directory.name, allow_patterns=missing)

    for part in parts:
        file_set = next(filter(available.issuperset, _FILE_SETS[part]), None)
        if file_set is None:
            raise InputError(f"The model '{source}' has no {part} on the hub: it lacks {_FILE_SETS[part][0][0]}.")
        download_files(_OPTIONAL_FILES.get(part, ()))
        download_files(file_set)
        download_files(_list_shards(directory / file_set[0]))
    return directory


def _explain_failure(source: str, revision: str | None, error: BaseException) -> str:
    """Return the cause of a failed download and its remedy, on one line."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    # The client wraps most HTTP errors in a connection error, and puts the reason after the first line.
    http_error = next((cause for cause in causes if isinstance(cause, errors.HfHubHTTPError)), None)
    detail = " ".join(str(http_error or error).split()).rstrip(".") or type(error).__name__
    if isinstance(http_error, errors.GatedRepoError):
        model_url = f"{huggingface_hub.constants.ENDPOINT}/{source}"
        return f"it is gated. Request access at {model_url}, and then {LOGIN_HINT}. The hub responded: {detail}."
    if isinstance(http_error, errors.RepositoryNotFoundError):
        return f"it does not exist or is private. Check its name; for a private model, {LOGIN_HINT}."
    if http_error and http_error.response.status_code in (401, 403):
        return f"access was denied: {detail}. For a token that may read the model, {LOGIN_HINT}."
    if not http_error and len(causes) > 1:
        detail += f" ({' '.join(str(causes[-1]).split())})"
    command = f"hf download {source}" + (f" --revision {revision}" if revision else "")
    return (
        f"{detail}. Check its name, or run `{command}` where the hub can be reached and copy the cache, HF_HOME, to "
        "this machine. `webly bundle` packs a model with its encoders."
    )


def download_snapshot(source: str, revision: str | None, *parts: Part, bundle: str | None = None) -> Snapshot:
    """Return a local directory with all the files of `parts`. The directory `bundle` takes precedence over the cache.

    Complete local files are used without a request to the hub, which every worker would send, and which hangs offline.
    """
    if os.path.isdir(source):
        return Snapshot(Path(source), None)
    bundled_name = f"{source}/{revision}"
    if bundle and all(_has_part(Path(bundle, bundled_name), part) for part in parts):
        record_loaded_path(bundled_name, Path(bundle, bundled_name))
        return Snapshot(Path(bundle, bundled_name), revision)
    directory = None
    with contextlib.suppress(errors.LocalEntryNotFoundError):
        cached = huggingface_hub.snapshot_download(source, revision=revision, local_files_only=True, allow_patterns=[])
        directory = Path(cached)
    missing = [part for part in parts if directory is None or not _is_part_cached(source, directory, part)]
    if directory is None or missing:
        try:  # A partial snapshot is completed at its own commit, even if the branch has moved.
            directory = _download_parts(source, directory.name if directory else revision, missing)
        except InputError:
            raise
        except Exception as error:  # The client's network errors have no common base class across its releases.
            raise UnavailableModelError(
                f"The model '{source}' is not complete on this machine (missing: {', '.join(missing)}) and could not "
                f"be downloaded: {_explain_failure(source, revision, error)}"
            ) from error
    record_loaded_path(f"{source}/{directory.name}", directory)
    return Snapshot(directory, directory.name)


def load_pretrained(model_class: Any, source: str, revision: str | None, bundle: str | None = None) -> Any:
    """Return a transformers model in float32. Missing weights are an error, except a pooler's: it is removed."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    directory = download_snapshot(source, revision, "config", "weights", bundle=bundle).directory
    model, report = model_class.from_pretrained(
        directory, dtype="float32", output_loading_info=True, trust_remote_code=False
    )
    missing = [name for name in report["missing_keys"] if not name.endswith("masked_spec_embed")]
    if any(name.startswith("pooler.") for name in missing):
        model.pooler = None
    if untrained := sorted(name for name in missing if not name.startswith("pooler.")):
        raise InputError(f"{source} has no weights for {format_truncated_list(untrained)}.")
    return model


def load_tokenizer(source: str, revision: str | None, bundle: str | None = None) -> Any:
    """Return a model's tokenizer. One with only special tokens, as transformers builds without files, is an error."""
    from transformers import AutoTokenizer

    directory = download_snapshot(source, revision, "config", "tokenizer", bundle=bundle).directory
    message = f"The tokenizer of '{source}' has no vocabulary. Put the model's tokenizer.json in {directory}."
    try:
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        if _has_part(directory, "tokenizer"):
            raise
        raise InputError(message) from error
    tokens = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - set(tokenizer.all_special_tokens)
    if not any(character.isalnum() for token in tokens for character in token):
        raise InputError(message)
    return tokenizer
