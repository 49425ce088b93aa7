"""Loads an ONNX bundle, and extracts features with its graphs. The bundle includes this module."""

import contextlib
import dataclasses
import os
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pipeline.apps.onnx_bundle.resampling import resample_windows
from pipeline.encoders.log_mel import SPECTROGRAMS
from pipeline.errors import InputError
from pipeline.media.decoder_process import DecoderProcess
from pipeline.media.sampling import DecodedVideo, InvalidVideoError, Pictures, Sampling, Sound
from pipeline.models import onnx_layout
from pipeline.models.model import Model, read_description
from pipeline.models.prediction import ExtractedVideo, pool_samples
from pipeline.models.thresholds import read_thresholds
from pipeline.models.timeline import Samples
from pipeline.runtime.prefetch import prefetch_items
from pipeline.storage import files, tar_members

GRAPH_INPUT = "samples"
_MAX_SAFE_WEIGHT = 63  # Without VNNI, sums of products with larger integer weights saturate in 16 bits.
VideoLocations = tuple[str, str | None]  # a video, and its separate audio file if it has one


def _create_damage_error(path: str, error: object) -> InputError:
    return InputError(f"{path} is missing or damaged. Copy the bundle again. The cause is: {error}")


def _read_arrays(path: str) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise _create_damage_error(path, error) from error


def load_onnx_model(directory: str) -> Model:
    if files.is_uri(directory):
        raise InputError(f"An ONNX bundle must be a local directory. Download {directory} first.")
    description = read_description(directory)
    model = Model.from_tensors(description, _read_arrays(os.path.join(directory, onnx_layout.CLASSIFIER_FILE)))
    return dataclasses.replace(model, thresholds=read_thresholds(directory))


def create_session(graph: str | bytes, weight_limit: int) -> Any:
    """Return an ONNX Runtime session on the CPU for `graph`, which is a path or a serialized model."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # By default, ONNX Runtime sends usage events to its publisher.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning would starve the decoder.
    if weight_limit > _MAX_SAFE_WEIGHT:  # On a CPU without VNNI, this selects slower kernels that cannot saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def run_session(session: Any, items: np.ndarray) -> np.ndarray:
    """Return the (items, feature_dim) vectors of a graph, which takes one item at a time."""
    return np.concatenate([session.run(None, {GRAPH_INPUT: item[None]})[0] for item in items])


def apply_front_end(windows: np.ndarray, sample_rate: int, sound: Sound, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Return the input of an audio graph. `arrays` is the content of the modality's `FRONT_END_FILE`."""
    sample_count = round(sound.seconds * sound.rate)
    resampled = resample_windows(windows, sample_rate, sound.rate, arrays["gains"])[:, :sample_count]
    if sound.front_end in SPECTROGRAMS:
        resampled = SPECTROGRAMS[sound.front_end](resampled, arrays["filters"])
    return np.ascontiguousarray(resampled, np.float32)


def _parse_sampling(fields: dict[str, Any]) -> Sampling:
    return Sound(**fields) if "front_end" in fields else Pictures(**fields)


class OnnxVideoReader:
    """Extracts a bundle's features from videos. Each graph loads on first use, since a video may lack its modality."""

    def __init__(self, directory: str, model: Model) -> None:
        self._directory = os.path.abspath(directory)
        self._model = model
        manifest_path = os.path.join(directory, onnx_layout.MANIFEST_FILE)
        if not (manifest := files.read_json(manifest_path)):
            raise _create_damage_error(manifest_path, "it is not a JSON document")
        if manifest["format"] > onnx_layout.ONNX_FORMAT_VERSION:
            raise InputError(f"The bundle in {directory} was written by a newer webly. Run its own predict.py.")
        self._samplings = {modality: _parse_sampling(fields) for modality, fields in manifest["samplings"].items()}
        self._front_ends = {
            modality: _read_arrays(self._get_path(onnx_layout.FRONT_END_FILE, modality))
            for modality, sampling in self._samplings.items()
            if isinstance(sampling, Sound)
        }
        self._weight_limit = manifest["weight_limit"]
        self._sessions: dict[str, Any] = {}
        self._decoder = DecoderProcess("pyav", manifest["decode_timeout"])

    def _get_path(self, template: str, modality: str) -> str:
        return os.path.join(self._directory, template.format(modality=modality))

    def _get_session(self, modality: str) -> Any:
        if modality not in self._sessions:
            path = self._get_path(onnx_layout.GRAPH_FILE, modality)
            try:
                self._sessions[modality] = create_session(path, self._weight_limit)
            except ImportError:
                raise
            except Exception as error:  # ONNX Runtime's errors have no common base class.
                raise _create_damage_error(path, error) from error
        return self._sessions[modality]

    def load_networks(self) -> None:
        for modality in self._samplings:
            self._get_session(modality)

    def _decode_parts(self, videos: Iterable[VideoLocations]) -> Iterator[tuple[str, DecodedVideo, bool]]:
        """Yield the location, a part, and whether it is the last. A failure ends a video with a `part_count` of 0."""
        for location, audio_location in videos:
            index = 0
            part_count = 1
            while index < part_count:
                try:
                    part = self._decoder.decode_files(location, audio_location, self._samplings, index)
                    part_count = part_count if index else part.part_count
                except (InvalidVideoError, OSError) as error:
                    part = DecodedVideo(part_count=0, note=str(error))
                    part_count = 0
                index += 1
                yield location, part, index >= part_count

    def _encode_part(self, part: DecodedVideo) -> DecodedVideo:
        """Replace the samples in `part` with their vectors, and return it."""
        for modality, items in part.samples.items():
            sampling = self._samplings[modality]
            if isinstance(sampling, Sound):
                items = apply_front_end(items, part.sample_rate, sampling, self._front_ends[modality])
            part.samples[modality] = run_session(self._get_session(modality), items)
        return part

    def _join_parts(self, location: str, parts: list[DecodedVideo]) -> ExtractedVideo:
        parts = parts if parts[-1].part_count else parts[-1:]
        samples = {}
        for modality, feature_dim in self._model.feature_dims.items():
            samples[modality] = Samples.create_empty(1, feature_dim)
            if parts_with_samples := [part for part in parts if modality in part.samples]:
                times = np.concatenate([part.times[modality] for part in parts_with_samples])
                vectors = np.concatenate([part.samples[modality] for part in parts_with_samples])
                samples[modality] = Samples.from_video(times, vectors)
        return pool_samples(self._model, tar_members.format_display_path(location), samples, parts[0].note or None)

    def __call__(self, videos: Iterable[VideoLocations]) -> Iterator[ExtractedVideo]:
        """Yield the features of `videos` in order. Each part is decoded while the previous one is encoded."""
        parts = []
        with contextlib.closing(prefetch_items(self._decode_parts(videos))) as decoded_parts:
            for location, part, is_last in decoded_parts:
                parts.append(self._encode_part(part))
                if is_last:
                    yield self._join_parts(location, parts)
                    parts = []

    def close(self) -> None:
        self._decoder.close()
