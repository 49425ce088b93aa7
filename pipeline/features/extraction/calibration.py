"""Loading an encoder before extraction, which detects errors early, and calibrating it on a few videos."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from pipeline.encoders.settings import EncoderSettings
from pipeline.encoders.spec import EncoderSpec
from pipeline.errors import InputError
from pipeline.features.extraction.operators import VideoDecoder, VideoRecord
from pipeline.media.sampling import Pictures, Sampling

_CALIBRATION_VIDEO_COUNT = 8
_MIN_KEPT_FRAMES = 2  # of a new spec; a stored spec keeps its value


def _create_zero_input(sampling: Sampling, bundle: str | None) -> np.ndarray:
    if isinstance(sampling, Pictures):
        return np.zeros((1, sampling.length, sampling.height, sampling.width, 3), np.uint8)
    from pipeline.encoders.spectra import apply_front_end

    return apply_front_end(np.zeros((1, sampling.rate), np.float32), sampling.rate, sampling, bundle)[:1]


def _decode_calibration_samples(
    spec: EncoderSpec, locations: list[str], decoder: str, timeout: float
) -> list[np.ndarray]:
    """Return up to four frames, or one clip or window, from each of the first decodable videos."""
    max_count = 4 if isinstance(spec.sampling, Pictures) and spec.sampling.length == 1 else 1
    sampling = dataclasses.replace(spec.sampling, count=min(spec.sampling.count or 4, max_count), every=None)
    specs = {"calibration": dataclasses.replace(spec, sampling=sampling)}
    samples: list[np.ndarray] = []
    with contextlib.closing(VideoDecoder(specs, decoder, timeout)) as video_decoder:
        for location in locations:
            samples += next(video_decoder.decode_parts(VideoRecord(location, list(specs)))).values.values()
            if len(samples) == _CALIBRATION_VIDEO_COUNT:
                break
    return samples


def prepare_encoder(
    decoder: str, timeout: float, item: tuple[str, EncoderSettings, list[str]]
) -> tuple[str, dict[str, Any]]:
    """Return the modality and the metadata of its `EncoderSpec`, for an `item` of (modality, settings, locations)."""
    from pipeline.encoders.encoder import load_encoder
    from pipeline.encoders.int8 import needs_calibration
    from pipeline.encoders.runner import EncoderRunner
    from pipeline.runtime.device import get_device

    modality, settings, locations = item
    encoder = load_encoder(settings)
    device = get_device()
    try:
        features = EncoderRunner(encoder, device)([_create_zero_input(encoder.sampling, settings.bundle_directory)])
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The encoder '{settings.encoder}' fails on the input that it requests: {error}") from error
    settings = settings.model_copy(update={"revision": encoder.revision})
    calibration = {"ranges": {}, "videos": _CALIBRATION_VIDEO_COUNT}  # The full count prevents a recalibration.
    spec = EncoderSpec(settings, encoder.sampling, features.shape[1], calibration, encoder.prompts is not None)
    if needs_calibration(encoder.network):
        samples = _decode_calibration_samples(spec, locations if settings.precision == "auto" else [], decoder, timeout)
        calibration = EncoderRunner.compute_calibration(encoder, device, samples) | {"videos": len(samples)}
    sampling = encoder.sampling
    if isinstance(sampling, Pictures) and sampling.count is None and not sampling.every:
        sampling = dataclasses.replace(sampling, keyframes_first=True, min_kept_frames=_MIN_KEPT_FRAMES)
    return modality, dataclasses.replace(spec, sampling=sampling, calibration=calibration).dump_metadata()
