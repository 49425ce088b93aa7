"""Loads a job's settings from its file, its overrides and the defaults."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipeline.config import saved_annotations
from pipeline.config.document import JobLike, list_locations, read_document
from pipeline.config.presets import PRESETS, FeatureDefaults, expand_defaults, get_latest_defaults
from pipeline.config.settings import DERIVED_FIELDS, Job
from pipeline.errors import InputError, format_suggestion
from pipeline.models.portable import open_encoders
from pipeline.models.publication import Publication
from pipeline.readers.annotations.report_annotations import merge_annotations
from pipeline.readers.concepts import parse_inline_concepts
from pipeline.readers.registry import SOURCES, open_source
from pipeline.readers.source import check_modality_name
from pipeline.storage import files
from pipeline.storage.hub.snapshots import expire_revisions
from pipeline.storage.marker import read_saved_defaults
from pipeline.storage.output import Output
from pipeline.training.settings import TEXT


def get_annotation_file_name(job_file: str | None) -> str:
    """Return the name of the annotation file of a job that has no `reviewed` key. Job files do not share one."""
    stem = Path(job_file or "job").stem
    return "reviewed.csv" if stem == "job" else f"{stem}-reviewed.csv"


def _find_output_annotations(output: str, job_file: str | None) -> str | None:
    """Return the job's annotation file in `output`. `reviewed.csv` there belongs to the job that made OUTPUT/model."""
    job_path = files.join(output, get_annotation_file_name(job_file))
    shared_path = files.join(output, get_annotation_file_name(None))
    if files.stat(job_path):
        return job_path
    if job_path == shared_path or not files.stat(shared_path):
        return None
    owner = Publication(Output(output)).read_current().get("job_file")
    return shared_path if not owner or Path(owner).name == Path(job_file or "").name else None


def _read_output_defaults(document: dict[str, Any]) -> FeatureDefaults | None:
    """Return the output's saved defaults. A new output with `adapt` uses its source's, so that the features match."""
    if document.get("defaults") == "latest" or not isinstance(document.get("output"), str):
        return None
    defaults = read_saved_defaults(document["output"])
    adapt = document.get("adapt")
    if defaults is None and isinstance(adapt, dict) and isinstance(adapt.get("source"), str):
        defaults = read_saved_defaults(adapt.get("source_output") or read_document(adapt["source"])["output"])
    return defaults and expand_defaults(defaults)


def _read_model_features(document: dict[str, Any]) -> dict[str, Any]:
    encoders = open_encoders(document["model"], bool(document.get("trust_code")))
    features = {name: encoder["settings"] for name, encoder in encoders.items() if "settings" in encoder}
    if not features:
        raise InputError(f"The model {document['model']} was trained on imported features, and cannot read videos.")
    return features


def _requires_vgg(document: dict[str, Any]) -> bool:
    """Return whether the job has settings that only VGG-16 supports, which makes it the default rgb encoder."""
    match document:
        case {"matcher": {"imagenet": imagenet}} if imagenet:
            return True
        case {"features": {"rgb": {"weights": str(weights)}}}:
            return weights.endswith((".pth", ".pt", ".bin", ".safetensors"))
    return False


def _select_defaults(document: dict[str, Any], saved: FeatureDefaults, preset: str, has_videos: bool) -> dict[str, Any]:
    """Return the default settings of each modality for this job."""
    requested = document.get("features", {})
    defaults = dict(saved[preset]) if has_videos else {TEXT: saved[preset][TEXT]}
    if isinstance(requested.get(TEXT), dict) and requested[TEXT].keys() - {"encoder", "embeddings"}:
        defaults[TEXT] = defaults[TEXT] | {"encoder": "textcnn"}  # the other keys are the TextCNN's
    if has_videos and document.get("model"):
        return _read_model_features(document) | {TEXT: defaults[TEXT]}
    if has_videos and _requires_vgg(document):
        defaults["rgb"] = saved["paper"]["rgb"]
    if requested.get("rgb") is False and "motion" in defaults:
        defaults["motion"] = defaults["motion"] | {"clips": 2}  # no other modality would see a long video's frames
    return defaults


def _merge_features(requested: dict[str, Any], defaults: dict[str, Any], has_videos: bool) -> dict[str, Any]:
    """Return the settings of each enabled modality."""
    features = {}
    for name in defaults | requested:
        value = requested.get(name)
        settings = value if isinstance(value, dict) else {}
        if not isinstance(value, dict | bool | None):
            settings = {"encoder": value}
        if name in defaults:
            if value is not False:
                features[name] = defaults[name] | settings
        elif not has_videos:
            if value not in (False, True):
                raise InputError(f"features: unknown modality '{name}'. An imported modality can only be set to false.")
        elif "encoder" in settings and re.fullmatch(r"\w+", str(name)):
            check_modality_name(name)
            features[name] = settings
        else:
            hint = format_suggestion(str(name), defaults) or " A new modality needs a one-word name and an encoder."
            raise InputError(f"features: unknown modality '{name}'.{hint}")
    return features


def _resolve_fields(document: dict[str, Any], job_file: str | None, with_output: bool, for_run: bool) -> dict[str, Any]:
    """Return the fields of `Job` for a job's document."""
    for name in document.keys() & DERIVED_FIELDS:
        raise InputError(f"unknown key '{name}'. A modality's settings go under features.")
    if with_output and "reviewed" not in document and isinstance(document.get("output"), str):
        document = document | {"reviewed": _find_output_annotations(document["output"], job_file)}
    document = {name: value for name, value in document.items() if value is not None}
    if isinstance(document.get("concepts"), list):
        document["listed"] = parse_inline_concepts(document.pop("concepts"))
    sources = {kind: document.pop(kind) for kind in SOURCES if kind in document}
    has_videos = any(open_source(kind, str(location)).has_videos for kind, location in sources.items())
    requested = document.get("features", {})
    train = document.get("train", {})
    if not isinstance(requested, dict) or not isinstance(train, dict):
        raise InputError("features and train each have to be a mapping of KEY: VALUE lines.")

    preset = document["preset"] if str(document.get("preset")) in PRESETS else "default"
    saved = (with_output and _read_output_defaults(document)) or get_latest_defaults()
    if for_run:  # no model reads text features, so a run that changes their defaults invalidates no stored model
        saved = {name: saved[name] | {TEXT: latest[TEXT]} for name, latest in get_latest_defaults().items()}
    features = _merge_features(requested, _select_defaults(document, saved, preset, has_videos), has_videos)
    return {
        "decoder": PRESETS[preset]["decoder"],
        **document,
        "sources": sources,
        "job_file": job_file,
        "kept_defaults": saved,
        "train": PRESETS[preset]["train"] | train,
        TEXT: features.pop(TEXT, None),
        "features": features,
        "dropped": [str(name) for name, value in requested.items() if value is False],
    }


def _validate_job(job: JobLike, overrides: list[str], with_output: bool, for_run: bool) -> Job:
    job_file = None if isinstance(job, Mapping) else os.path.abspath(job)
    try:
        return Job.model_validate(_resolve_fields(read_document(job, overrides), job_file, with_output, for_run))
    except ValidationError as error:
        details = error.errors()[0]
        setting = ".".join(map(str, details["loc"])).removeprefix("sources.")
        if details["loc"][:1] == (TEXT,):
            setting = f"features.{setting}"
        problem = details["msg"].removeprefix("Value error, ")
        if details["type"] not in ("value_error", "missing"):
            problem += f", not {details['input']!r}."
        name = os.path.basename(job_file) if job_file else "The job"
        raise InputError(f"{name}: {setting}: {problem}" if setting else f"{name}: {problem}") from None


def load_job(job: JobLike, overrides: Iterable[str] = (), with_output: bool = True, for_run: bool = False) -> Job:
    """Return the job's settings, after merging the annotations that its reports saved into its `reviewed` file.

    Unless `with_output` is false, the feature defaults are those that the job's output saved. With `for_run`, the
    text modality has the latest defaults.
    """
    overrides = list(overrides)
    expire_revisions()
    settings = _validate_job(job, overrides, with_output, for_run)
    file_name = get_annotation_file_name(settings.job_file)
    if annotations := saved_annotations.find_saved_annotations(job, settings, overrides):
        location = _validate_job(job, overrides, True, for_run).reviewed
        location = location or saved_annotations.assign_annotation_file(settings, file_name)
        table = settings.model_copy(update={"reviewed": location}).get_table("reviewed")
        merge_annotations(annotations, table, settings.read_concepts())
        settings = _validate_job(job, overrides, with_output, for_run)
    if with_output:
        saved_annotations.warn_of_unused_file(settings, overrides, file_name)
    return settings


def check_not_an_input(location: str, settings: Job, job: JobLike) -> None:
    """Raise InputError if `location` is a file that the job reads, with its overrides or without them."""
    inputs = [*list_locations(settings.model_dump()).values(), *list_locations(read_document(job)).values()]
    inputs += [] if isinstance(job, Mapping) else [os.fspath(job)]
    if settings.source and not settings.has_videos and files.stat(location):
        root, stats = files.find_files(str(settings.source.location))
        inputs += [files.join(root, path) for path in stats if files.get_name(path) == files.get_name(location)]
    if any(files.is_same_file(location, input_location) for input_location in inputs):
        raise InputError(f"{location} is one of the job's inputs. Write to another file.")
