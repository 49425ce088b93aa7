"""Predicts the top concepts of new videos from a model directory, without a job."""

import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import IO, Any

from pipeline.apps.onnx_bundle.runtime import OnnxVideoReader, load_onnx_model
from pipeline.errors import InputError
from pipeline.features.extraction.inference import (
    Reader,
    VideoReader,
    extract_videos,
    list_videos_at,
    read_feature_files,
    reads_videos,
)
from pipeline.models.model import Model
from pipeline.models.onnx_layout import is_onnx_bundle
from pipeline.models.portable import load_portable_model
from pipeline.models.prediction import ExtractedVideo, build_prediction
from pipeline.runtime.settings import Resources

VideoInput = str | os.PathLike | bytes | bytearray | memoryview | IO[bytes]  # a location, content, or an open file


def _restrict_to_cpu(is_restricted: bool) -> contextlib.AbstractContextManager[None]:
    """Return a context in which networks are loaded on the CPU, if `is_restricted`."""
    if not is_restricted:
        return contextlib.nullcontext()
    from pipeline.runtime.device import limit_torch_resources

    return limit_torch_resources(Resources(gpus=0))


def _load_model(directory: str, trust_code: bool) -> tuple[Model, Callable[[Model], Reader]]:
    """Return the model, and the function that opens its video reader. An ONNX bundle runs its graphs."""
    if is_onnx_bundle(directory):
        return load_onnx_model(directory), functools.partial(OnnxVideoReader, directory)
    return load_portable_model(directory, trust_code), VideoReader


def predict(
    model: str | os.PathLike,
    *videos: str | os.PathLike,
    top: int | None = None,
    quiet: bool = False,
    trust_code: bool = False,
    moments: bool = False,
    cpu: bool = False,
) -> list[dict[str, Any]]:
    """Return for each video its name in `video`, and its top `concepts`, each with `concept` and `score`.

    An unreadable video has an `error`. With `moments`, each concept has a list of `start`, `end` and `score`.
    If the model has saved thresholds, each concept also has its `threshold` and `is_positive`.
    """
    loaded_model, open_reader = _load_model(os.fspath(model), trust_code)
    encoded_videos = extract_videos(loaded_model, [os.fspath(video) for video in videos], quiet, open_reader)
    with _restrict_to_cpu(cpu):
        return [build_prediction(loaded_model, video, top or 20, moments) for video in encoded_videos]


def _materialize_video(video: VideoInput, temp_directory: str, index: int) -> tuple[str, str]:
    """Return a location that a decoder process can open, and the video's display name."""
    if isinstance(video, str | os.PathLike):
        return os.fspath(video), os.fspath(video)
    location = os.path.join(temp_directory, f"{index}.video")
    with open(location, "wb") as file:
        if isinstance(video, bytes | bytearray | memoryview):
            file.write(video)
        else:
            shutil.copyfileobj(video, file)
    name = getattr(video, "name", None)
    return location, name if isinstance(name, str) else f"video {index}"


class Predictor:
    """A model with its encoders loaded. It is thread-safe, and encodes for one caller at a time."""

    def __init__(self, model: Model, open_reader: Callable[[Model], Reader] = VideoReader) -> None:
        self.concepts = model.concepts
        self._model = model
        self._lock = threading.Lock()
        self._reader = open_reader(model) if reads_videos(model) else None
        if self._reader:
            self._reader.load_networks()
            weakref.finalize(self, self._reader.close)

    def _encode_videos(self, videos: Iterable[VideoInput], temp_directory: str) -> list[ExtractedVideo]:
        if not self._reader:
            paths = [os.fspath(video) for video in videos if isinstance(video, str | os.PathLike)]
            if not paths:
                raise InputError("This model was trained on imported features, so it accepts only feature files.")
            return list(read_feature_files(self._model, paths))
        inputs = [_materialize_video(video, temp_directory, index) for index, video in enumerate(videos)]
        names = dict(inputs)
        listed_videos = [video for location, _ in inputs for video in list_videos_at(location)]
        with self._lock:
            results = list(self._reader(listed_videos))
        return [dataclasses.replace(video, name=names.get(video.name, video.name)) for video in results]

    def predict(self, videos: VideoInput | Iterable[VideoInput], top: int = 20, moments: bool = False) -> Any:
        """Return the list that `webly.predict` returns, or for a single video its only item."""
        is_single = isinstance(videos, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(videos, "read")
        inputs: Any = [videos] if is_single else videos
        with tempfile.TemporaryDirectory(prefix="webly-") as temp_directory:
            encoded_videos = self._encode_videos(inputs, temp_directory)
        results = [build_prediction(self._model, video, top, moments) for video in encoded_videos]
        return results[0] if is_single and len(results) == 1 else results

    __call__ = predict


def predictor(model: str | os.PathLike, trust_code: bool = False, cpu: bool = False) -> Predictor:
    """Load a model and its encoders once, for repeated predictions."""
    with _restrict_to_cpu(cpu):
        return Predictor(*_load_model(os.fspath(model), trust_code))
