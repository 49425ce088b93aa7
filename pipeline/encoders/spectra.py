"""Audio front ends, which map (windows, samples) to a network's input. They run with the decoders, without PyTorch.

The names of the front ends are public and stored.
"""

import functools
import pkgutil
from typing import Any

import librosa
import numpy as np

from pipeline.encoders import log_mel
from pipeline.media.sampling import Sound


def apply_front_end(windows: np.ndarray, sample_rate: int, sound: Sound, bundle: str | None = None) -> np.ndarray:
    resampled = librosa.resample(windows, orig_sr=sample_rate, target_sr=sound.rate)
    resampled = librosa.util.fix_length(resampled, size=round(sound.seconds * sound.rate))
    function = _FRONT_ENDS.get(sound.front_end) or pkgutil.resolve_name(sound.front_end)
    arguments = [] if sound.argument is None else [sound.argument]
    options = {"bundle": bundle} if function is pretrained else {}
    return np.ascontiguousarray(function(resampled, *arguments, **options), np.float32)


def waveform(windows: np.ndarray) -> np.ndarray:
    return windows


@functools.cache
def _build_whisper_filters(band_count: int) -> np.ndarray:
    return librosa.filters.mel(sr=16_000, n_fft=400, n_mels=band_count)


def whisper(windows: np.ndarray, bands: str) -> np.ndarray:
    """Return Whisper's log-mel spectrogram, as (windows, bands, frames)."""
    return log_mel.compute_whisper_spectrogram(windows, _build_whisper_filters(int(bands)))


@functools.cache
def _build_vggish_filters() -> np.ndarray:
    """Return triangular filters that are linear in mel, as in VGGish's training. librosa's are linear in hertz."""
    mels = librosa.hz_to_mel(librosa.fft_frequencies(sr=16_000, n_fft=512), htk=True)
    edges = np.linspace(librosa.hz_to_mel(125, htk=True), librosa.hz_to_mel(7500, htk=True), 66)
    return np.maximum(0, 1 - np.abs(mels - edges[1:-1, None]) / (edges[1] - edges[0]))


def vggish(windows: np.ndarray) -> np.ndarray:
    """Return VGGish's log-mel spectrogram, as (patches, 96 frames, 64 bands)."""
    return log_mel.compute_vggish_spectrogram(windows, _build_vggish_filters())


def build_mel_filters(sound: Sound) -> np.ndarray:
    """Return the (bands, frequencies) filters of a front end that is in `log_mel.SPECTROGRAMS`."""
    return _build_vggish_filters() if sound.front_end == "vggish" else _build_whisper_filters(int(sound.argument or ""))


@functools.cache
def load_feature_extractor(source: str, bundle: str | None = None) -> Any:
    """Return a model's feature extractor. `source` is NAME@REVISION or DIRECTORY@."""
    from transformers import AutoFeatureExtractor

    from pipeline.encoders.hub import download_snapshot

    name, _, revision = source.rpartition("@")
    directory = download_snapshot(name, revision or None, "config", "processor", bundle=bundle).directory
    return AutoFeatureExtractor.from_pretrained(directory, trust_remote_code=False)


def pretrained(windows: np.ndarray, source: str, bundle: str | None = None) -> np.ndarray:
    """Return the output of a transformers model's feature extractor."""
    extractor = load_feature_extractor(source, bundle)
    inputs = extractor(list(windows), sampling_rate=extractor.sampling_rate, return_tensors="np")
    return inputs[extractor.model_input_names[0]]


_FRONT_ENDS: dict[str, Any] = {"waveform": waveform, "whisper": whisper, "vggish": vggish, "pretrained": pretrained}
