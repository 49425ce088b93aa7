"""The two steps of extraction: decoding on CPUs, and encoding on the best device."""

import contextlib
import copy
import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeline.data.catalog.sharded_artifact import FAILED, RETRY
from pipeline.encoders.spec import EncoderSpec
from pipeline.media.decoder_process import DecoderProcess
from pipeline.media.sampling import InvalidVideoError, Sound
from pipeline.models.timeline import Samples
from pipeline.runtime.prefetch import prefetch_items
from pipeline.storage import files


@dataclass
class VideoRecord:
    """One part of a video, as it passes through the operators. `tables` lists the fields that cross processes."""

    location: str
    modalities: list[str]
    row: int = 0  # in its shard
    index: int = 0  # among the videos to extract in its shard
    stat: tuple[int, int] | None = None  # the size and mtime in the catalog
    audio_location: str | None = None  # if the audio is a separate file
    values: dict[str, np.ndarray] = field(default_factory=dict)  # the decoded samples, and later their vectors
    times: dict[str, np.ndarray] = field(default_factory=dict)  # (samples, 2): each sample's interval
    part: int = 0
    part_count: int = 1  # more for a long video with `every`
    failure: str | None = None  # FAILED or RETRY
    reason: str | None = None
    thumbnails: dict[str, bytes] = field(default_factory=dict)
    precisions: dict[str, str] = field(default_factory=dict)

    @property
    def is_last_part(self) -> bool:
        return self.part == self.part_count - 1

    def get_samples(self, modality: str, feature_dim: int) -> Samples:
        if modality not in self.values:
            return Samples.create_empty(1, feature_dim)
        return Samples.from_video(self.times[modality], self.values[modality])


def _concatenate_parts(parts: list[VideoRecord]) -> VideoRecord:
    if failed_part := next((part for part in parts if part.failure), None):
        return failed_part
    video = replace(parts[0], values={}, times={})
    for modality in video.modalities:
        if parts_with_values := [part for part in parts if modality in part.values]:
            video.values[modality] = np.concatenate([part.values[modality] for part in parts_with_values])
            video.times[modality] = np.concatenate([part.times[modality] for part in parts_with_values])
    return video


def join_parts(parts: Iterable[VideoRecord]) -> Iterator[VideoRecord]:
    """Yield complete videos from their encoded `parts`, which are in order."""
    pending_parts = []
    for part in parts:
        pending_parts.append(part)
        if part.is_last_part:
            yield _concatenate_parts(pending_parts)
            pending_parts = []


def _encode_thumbnail(frame: np.ndarray) -> bytes:
    from PIL import Image  # every command imports this module, and few need Pillow

    image = Image.fromarray(frame)
    image.thumbnail((128, 128))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=60)
    return jpeg.getvalue()


class VideoDecoder:
    def __init__(self, specs: dict[str, EncoderSpec], decoder: str, timeout: float) -> None:
        self._specs = specs
        self._process = DecoderProcess(decoder, timeout)

    def _decode_part(self, video: VideoRecord) -> VideoRecord:
        """Fill in the samples of `video`, or its failure, and return it."""
        samplings = {modality: self._specs[modality].sampling for modality in video.modalities}
        try:
            try:
                location = files.download_if_on_hub(video.location)  # here, it does not count toward the timeout
                audio_location = video.audio_location and files.download_if_on_hub(video.audio_location)
                decoded = self._process.decode_files(location, audio_location, samplings, video.part)
            finally:
                if video.stat:
                    size, mtime = video.stat
                    if files.stat(video.location) != (size, files.truncate_mtime(video.location, mtime)):
                        raise OSError("the file changed or was deleted while the run was reading it")
        except (InvalidVideoError, OSError) as error:
            video.failure = FAILED if isinstance(error, InvalidVideoError) else RETRY
            video.reason = str(error)
            return video
        video.reason = decoded.note or None
        video.times = decoded.times
        if video.part == 0:
            video.part_count = decoded.part_count
        for modality, samples in decoded.samples.items():
            spec = self._specs[modality]
            if isinstance(spec.sampling, Sound):
                from pipeline.encoders.spectra import apply_front_end

                samples = apply_front_end(samples, decoded.sample_rate, spec.sampling, spec.settings.bundle_directory)
            else:
                video.thumbnails[modality] = _encode_thumbnail(samples[len(samples) // 2, 0])
            video.values[modality] = samples
        return video

    def decode_parts(self, video: VideoRecord) -> Iterator[VideoRecord]:
        """Yield every part of `video` in order. The parts after a failed one are empty."""
        part = self._decode_part(copy.deepcopy(video))
        part_count = part.part_count
        failure = part.failure
        yield part
        for index in range(1, part_count):
            part = replace(copy.deepcopy(video), part=index, part_count=part_count)
            yield part if failure else self._decode_part(part)
            failure = failure or part.failure

    def close(self) -> None:
        self._process.close()


class VideoEncoder:
    """Runs every modality's network on one device. Each loads on first use, since a few videos may all lack it."""

    def __init__(self, specs: dict[str, EncoderSpec]) -> None:
        self._specs = specs
        self._runners: dict[str, Any] = {}

    def get_runner(self, modality: str) -> Any:
        if modality not in self._runners:
            self._runners[modality] = self._specs[modality].create_runner()
        return self._runners[modality]

    def load_networks(self) -> None:
        for modality in self._specs:
            self.get_runner(modality)

    def encode_videos(self, videos: list[VideoRecord]) -> list[VideoRecord]:
        """Replace the samples in `videos` with their vectors, and return `videos`."""
        for modality in self._specs:
            if batch := [video for video in videos if modality in video.values]:
                runner = self.get_runner(modality)
                features = runner.encode_samples([video.values[modality] for video in batch])
                for video, vectors in zip(batch, features, strict=True):
                    video.values[modality] = vectors
                    video.precisions[modality] = runner.precision
        return videos


class Extractor:
    """Extracts features without Ray. Each video is decoded while the previous one is encoded."""

    def __init__(self, specs: dict[str, EncoderSpec], decoder: str, timeout: float) -> None:
        self._first_modality = next(iter(specs))
        self._encoder = VideoEncoder(specs)
        self._decoder = VideoDecoder(specs, decoder, timeout)

    def load_networks(self) -> None:
        self._encoder.load_networks()

    def _encode_parts(self, videos: Iterable[VideoRecord]) -> Iterator[VideoRecord]:
        decoded = ([part] for video in videos for part in self._decoder.decode_parts(video))
        # The empty first batch arrives at once, so the first network loads while the decoder process starts.
        with contextlib.closing(prefetch_items(itertools.chain([[]], decoded))) as batches:
            for batch in batches:
                self._encoder.get_runner(self._first_modality)
                yield from self._encoder.encode_videos(batch)

    def __call__(self, videos: Iterable[VideoRecord]) -> Iterator[VideoRecord]:
        return join_parts(self._encode_parts(videos))

    def close(self) -> None:
        self._decoder.close()
