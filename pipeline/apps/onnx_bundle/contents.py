"""Builds the files of an ONNX bundle in memory, so that a model that cannot be exported leaves nothing on disk."""

import dataclasses
import io
import json
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

import librosa
import numpy as np

from pipeline.apps.onnx_bundle import vendoring
from pipeline.apps.onnx_bundle.graphs import export_graph, get_weight_limit
from pipeline.config.settings import DECODE_TIMEOUT_SECONDS
from pipeline.encoders.encoder import load_encoder
from pipeline.encoders.hub import collect_loaded_paths
from pipeline.encoders.log_mel import SPECTROGRAMS
from pipeline.encoders.spec import EncoderSpec
from pipeline.encoders.spectra import build_mel_filters
from pipeline.errors import InputError
from pipeline.media.sampling import Sound
from pipeline.models import onnx_layout
from pipeline.models.kernel import LocalizedSvm
from pipeline.models.model import DESCRIPTION_FILE, Model, read_description, read_tensors
from pipeline.storage import files
from pipeline.storage.artifact import Artifact, ManifestEntry

_REQUIREMENTS = "av>=19.2\nnumpy>=2\nonnxruntime>=1.32\n"
_ALTERNATIVE = "Bundle it without --onnx."


class OnnxContents(NamedTuple):
    contents: dict[str, bytes]  # by path in the bundle
    weight_names: dict[str, list[str]]  # by modality, the published weights that its graph was made from


def _check_model(model: Model, specs: Mapping[str, EncoderSpec]) -> None:
    """Raise InputError for what is known not to run with the bundle's three libraries."""
    if imported := [modality for modality in model.feature_dims if modality not in specs]:
        raise InputError(
            f"This model was trained on imported features ({', '.join(imported)}), so it has no encoder to export. "
            f"{_ALTERNATIVE}"
        )
    if any(isinstance(branch.classifier, LocalizedSvm) for branch in model.branches):
        raise InputError(f"This model fits a localized SVM for each video, which needs scikit-learn. {_ALTERNATIVE}")
    for modality, spec in specs.items():
        if isinstance(spec.sampling, Sound) and spec.sampling.front_end not in ("waveform", *SPECTROGRAMS):
            raise InputError(
                f"The {modality} encoder cannot be exported: its audio front end is '{spec.sampling.front_end}', "
                f"and an ONNX bundle has only waveform, {', '.join(SPECTROGRAMS)}. {_ALTERNATIVE}"
            )


def _allows_int8(model_directory: str, modality: str, key: str, spec: EncoderSpec) -> bool:
    """Return whether the run may have used 8 bits. Only a model that is still in its output has a record of that."""
    directory = model_directory if files.is_uri(model_directory) else os.path.abspath(model_directory)
    output_directory = files.get_parent(files.get_parent(files.join(directory, DESCRIPTION_FILE)))
    features = Artifact(files.join(output_directory, "features", modality, key), ManifestEntry)
    return spec.settings.precision == "auto" and "int8" in features.metadata.get("precisions", ["int8"])


def _serialize_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def measure_front_end(sound: Sound) -> dict[str, np.ndarray]:
    """Return the frequency response of librosa's resampler in `gains`, and any mel `filters`."""
    impulse = np.zeros(2 * sound.rate)
    impulse[sound.rate] = 1
    response = np.abs(np.fft.rfft(librosa.resample(impulse, orig_sr=len(impulse), target_sr=sound.rate)))
    filters = {"filters": build_mel_filters(sound)} if sound.front_end in SPECTROGRAMS else {}
    return {"gains": response / response[0]} | filters


def _describe_cause(error: BaseException) -> str:
    """Return the first line of the innermost error. The exporter wraps it in several pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__


def build_contents(model_directory: str, model: Model, specs: Mapping[str, EncoderSpec]) -> OnnxContents:
    """Return every file of the bundle, except the model card and those that are copied from `model_directory`."""
    _check_model(model, specs)
    contents = {path: source.encode() for path, source in vendoring.collect_sources().items()}
    contents["requirements.txt"] = _REQUIREMENTS.encode()
    tensors = read_tensors(model_directory, read_description(model_directory))
    contents[onnx_layout.CLASSIFIER_FILE] = _serialize_arrays(tensors)
    weight_names = {}
    precisions = {}
    for modality, spec in specs.items():
        if sys.stderr.isatty():
            print(f"Exporting the {modality} encoder", file=sys.stderr)
        with collect_loaded_paths() as downloads:
            encoder = load_encoder(spec.settings)
        allow_int8 = _allows_int8(model_directory, modality, model.encoders[modality]["key"], spec)
        try:
            graph = export_graph(encoder, allow_int8)
        except Exception as error:  # A custom network can make the exporter raise any exception.
            name = files.get_name(spec.settings.encoder)
            raise InputError(
                f"The {modality} encoder '{name}' cannot be exported to ONNX: {_describe_cause(error)}. {_ALTERNATIVE}"
            ) from error
        weight_names[modality] = list(downloads)
        precisions[modality] = graph.precision
        contents[onnx_layout.GRAPH_FILE.format(modality=modality)] = graph.content
        if isinstance(spec.sampling, Sound):
            front_end = _serialize_arrays(measure_front_end(spec.sampling))
            contents[onnx_layout.FRONT_END_FILE.format(modality=modality)] = front_end
    manifest = {
        "format": onnx_layout.ONNX_FORMAT_VERSION,
        "samplings": {modality: dataclasses.asdict(spec.sampling) for modality, spec in specs.items()},
        "precisions": precisions,
        "weight_limit": get_weight_limit(),
        "decode_timeout": DECODE_TIMEOUT_SECONDS,
    }
    contents[onnx_layout.MANIFEST_FILE] = json.dumps(manifest, indent=1).encode()
    return OnnxContents(contents, weight_names)
