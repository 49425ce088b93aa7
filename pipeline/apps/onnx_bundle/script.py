"""Predicts the top concepts of videos with the model in this directory. It needs onnxruntime, PyAV and NumPy.

    python predict.py VIDEO... [--json] [--top K] [--moments]

From Python, with this directory in `sys.path`:

    from predict import Predictor

    with Predictor() as predictor:
        results = predictor.predict("a.mp4", "b.mp4", top=3)
"""

import argparse
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

BUNDLE_DIRECTORY = str(Path(__file__).resolve().parent)
if BUNDLE_DIRECTORY not in sys.path:  # The imports below, and those of the decoder's process, come from here.
    sys.path.insert(0, BUNDLE_DIRECTORY)

from pipeline.apps.onnx_bundle.runtime import OnnxVideoReader, load_onnx_model  # noqa: E402
from pipeline.apps.prediction_text import print_predictions, sanitize_text  # noqa: E402
from pipeline.errors import InputError, WeblyError  # noqa: E402
from pipeline.media.file_types import VIDEO_EXTENSIONS, find_audio_location  # noqa: E402
from pipeline.models.prediction import build_prediction  # noqa: E402


def _list_videos(location: str) -> list[str]:
    """Return `location` if it is a file, or else the videos below it."""
    if os.path.isfile(location):
        return [location]
    paths = [path for path in sorted(Path(location).rglob("[!.]*")) if path.suffix[1:].lower() in VIDEO_EXTENSIONS]
    if not paths:
        raise InputError(f"There is no video at {location}.")
    return [str(path) for path in paths if path.is_file()]


class Predictor:
    """Keeps the graphs and the decoder loaded between calls. Threads may share it, and take turns."""

    def __init__(self, directory: str = BUNDLE_DIRECTORY) -> None:
        self._model = load_onnx_model(directory)
        self._reader = OnnxVideoReader(directory, self._model)
        self._lock = threading.Lock()
        self.concepts = self._model.concepts

    def predict(self, *videos: str | os.PathLike, top: int = 20, moments: bool = False) -> list[dict[str, Any]]:
        """Return for each video its name in `video`, and its top `concepts`, each with `concept` and `score`.

        An unreadable video has an `error`. With `moments`, each concept has a list of `start`, `end` and `score`.
        If the model has saved thresholds, each concept also has its `threshold` and `is_positive`.
        """
        if top < 1:
            raise InputError(f"Invalid top {top}: expected at least 1.")
        paths = [path for video in videos for path in _list_videos(os.fspath(video))]
        with self._lock:
            extracted_videos = self._reader((path, find_audio_location(path)) for path in paths)
            return [build_prediction(self._model, video, top, moments) for video in extracted_videos]

    def close(self) -> None:
        self._reader.close()

    def __enter__(self) -> "Predictor":  # noqa: UP037
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def predict(*videos: str | os.PathLike, top: int = 20, moments: bool = False) -> list[dict[str, Any]]:
    """Load the model, and return the result of `Predictor.predict`."""
    with Predictor() as predictor:
        return predictor.predict(*videos, top=top, moments=moments)


def main() -> int:
    parser = argparse.ArgumentParser(description="Predict the top concepts of videos.")
    parser.add_argument("videos", nargs="+", metavar="VIDEO", help="video files or directories")
    parser.add_argument("--top", type=int, metavar="K", help="concepts per video (default: 5, or 20 with --json)")
    parser.add_argument("--moments", action="store_true", help="add each concept's time intervals")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    arguments = parser.parse_intermixed_args()
    default_top = 20 if arguments.json else 5
    top = default_top if arguments.top is None else arguments.top
    try:
        results = predict(*arguments.videos, top=top, moments=arguments.moments)
        if arguments.json:
            print(json.dumps(results, indent=1))
        else:
            print_predictions(results)
        if results and all("error" in result for result in results):
            raise InputError(f"No video could be read. {results[0]['video']}: {results[0]['error']}.")
    except WeblyError as error:
        print(f"error: {sanitize_text(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
