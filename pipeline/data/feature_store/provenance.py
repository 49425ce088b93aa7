"""The record of the encoders that made a model's features, and the check that another job's features match it."""

from collections.abc import Iterable
from typing import Any

from pipeline.config.settings import Job
from pipeline.data.feature_store.store import FeatureStore
from pipeline.encoders.spec import EncoderSpec
from pipeline.errors import InputError


def describe_encoders(job: Job, store: FeatureStore, modalities: Iterable[str]) -> dict[str, Any]:
    """Return the `encoders` of a model's description: by modality, what is needed to encode a new video."""
    encoders: dict[str, Any] = {}
    for name in modalities:
        metadata = store.features[name].artifact.metadata
        encoders[name] = {"key": store.features[name].key, "width": metadata["width"]}
        if settings := job.features.get(name):
            spec = EncoderSpec.from_metadata(settings, metadata)
            encoders[name] |= {"settings": settings.model_dump(), "facts": spec.dump_metadata(), "decoder": job.decoder}
    return encoders


def check_compatibility(keys: dict[str, str], encoders: dict[str, Any], model_name: str) -> None:
    """Raise InputError unless the features with `keys` are those that `encoders` describes."""
    for name, encoder in encoders.items():
        if name not in keys:
            raise InputError(f"{model_name} uses the modality {name}, and this job has only {', '.join(keys)}.")
        if keys[name] != encoder["key"]:
            expected = encoder["settings"] if "settings" in encoder else f"imported, with {encoder['width']} values"
            raise InputError(f"This job's {name} features do not match those of {model_name}, which are {expected}.")
