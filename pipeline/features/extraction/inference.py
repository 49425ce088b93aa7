"""The features that a model needs, from new videos or from feature files."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np

from pipeline import progress
from pipeline.config.settings import DECODE_TIMEOUT_SECONDS
from pipeline.encoders.settings import EncoderSettings
from pipeline.encoders.spec import EncoderSpec, compute_encoder_key
from pipeline.errors import InputError
from pipeline.features.extraction.operators import Extractor, VideoRecord
from pipeline.media.file_types import find_audio_location
from pipeline.models.model import Model
from pipeline.models.prediction import ExtractedVideo, create_video, pool_samples
from pipeline.readers.features.feature_source import FeatureSource, allocate_features
from pipeline.readers.registry import SOURCES, open_source
from pipeline.readers.videos import archives
from pipeline.readers.videos.discovery import list_videos, pair_with_audio
from pipeline.storage import files, tar_members
from pipeline.storage.checksums import ChecksumCache


def list_videos_at(location: str) -> list[tuple[str, str | None]]:
    """Return (location, separate audio file or None) for a video, or for each in a directory, glob or archive."""
    if files.stat(location) and not files.get_name(location).lower().endswith(".tar"):
        return [(location, find_audio_location(location))]
    listing = list_videos(location, with_sidecars=False)
    paths = [(path, listing.audio_files.get(name)) for name, (path, _) in listing.videos.items()]
    for archive in listing.archives.items():
        paths += archives.scan_archive(listing.root, *archive).select("path", "sound").rows()
    if not paths:
        raise InputError(f"There is no video at {location}.")
    return [pair_with_audio(files.join(listing.root, path), audio_path) for path, audio_path in paths]


def get_encoder_specs(model: Model) -> dict[str, EncoderSpec]:
    """Return each modality's spec, after verifying its key. A model of imported features has none."""
    specs = {}
    for modality, record in model.encoders.items():
        if "settings" in record:
            settings = EncoderSettings(**record["settings"])
            if compute_encoder_key(ChecksumCache(), modality, settings) != record["key"]:
                raise InputError(f"{settings.weights or settings.encoder} has changed since the model was trained.")
            specs[modality] = EncoderSpec.from_metadata(settings, record["facts"])
    return specs


class Reader(Protocol):
    """The interface of `VideoReader`, which the reader of an ONNX bundle shares."""

    def __call__(self, videos: Iterable[tuple[str, str | None]]) -> Iterator[ExtractedVideo]: ...

    def load_networks(self) -> None: ...

    def close(self) -> None: ...


class VideoReader:
    """Extracts a model's features from videos, and keeps its networks and decoder process between calls."""

    def __init__(self, model: Model) -> None:
        self._model = model
        decoder = next(iter(model.encoders.values()))["decoder"]
        self.extractor = Extractor(get_encoder_specs(model), decoder, DECODE_TIMEOUT_SECONDS)

    def __call__(self, videos: Iterable[tuple[str, str | None]]) -> Iterator[ExtractedVideo]:
        """Yield the features of `videos`, which come from `list_videos_at`."""
        model = self._model
        records = (VideoRecord(location, list(model.encoders), audio_location=audio) for location, audio in videos)
        for video in self.extractor(records):
            samples = {modality: video.get_samples(modality, size) for modality, size in model.feature_dims.items()}
            yield pool_samples(model, tar_members.format_display_path(video.location), samples, video.reason)

    def load_networks(self) -> None:
        self.extractor.load_networks()

    def close(self) -> None:
        self.extractor.close()


def _open_feature_source(location: str) -> FeatureSource:
    sources = [source for kind in SOURCES if isinstance(source := open_source(kind, location), FeatureSource)]
    for source in sources:
        if files.get_name(location).lower().endswith(source.suffixes):
            return source
    suffixes = " and ".join(source.suffixes[0] for source in sources)
    raise InputError(f"This model was trained on imported features. It reads {suffixes} files, not {location}.")


def read_feature_files(model: Model, locations: list[str]) -> Iterator[ExtractedVideo]:
    for location in locations:
        source = _open_feature_source(location)
        scan = source.scan_file(location)
        dims = {(modality, size) for modality, size in scan.feature_dims if size and modality in model.feature_dims}
        if not dims or dims - model.feature_dims.items():
            actual = dict(scan.feature_dims)
            raise InputError(f"The model needs features {model.feature_dims}, and {location} has {actual}.")
        rows = np.arange(len(scan.ids))
        features = allocate_features(len(rows), dict(dims))
        source.read_features(location, scan.first_offsets, features, rows)
        all_samples = source.read_and_pool_samples(location, scan.first_offsets, features, rows)
        for row, video_id in enumerate(scan.ids):
            means = {modality: vectors[[row]] for modality, vectors in features.items()}
            samples = {modality: value[np.array([row])] for modality, value in all_samples.items()}
            yield create_video(model, video_id, means, samples, None)


def reads_videos(model: Model) -> bool:
    return any("settings" in record for record in model.encoders.values())


def extract_videos(
    model: Model, locations: list[str], quiet: bool, open_reader: Callable[[Model], Reader] = VideoReader
) -> Iterator[ExtractedVideo]:
    if not reads_videos(model):
        yield from read_feature_files(model, locations)
        return
    videos = [video for location in locations for video in list_videos_at(location)]
    with (
        contextlib.closing(open_reader(model)) as reader,
        progress.show_progress("predict", len(videos), "videos", not quiet) as advance,
    ):
        for video in reader(videos):
            advance(1)
            yield video
