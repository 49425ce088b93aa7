"""Decoding of mono audio windows, without loading the entire track."""

import itertools

import av
import numpy as np

from pipeline.media.container import suppress_ffmpeg_errors
from pipeline.media.sample_counts import compute_intervals, count_samples, split_into_parts
from pipeline.media.sampling import Sound
from pipeline.media.tracks import Track

_PREROLL_SECONDS = 0.5  # decoded and discarded after a seek, to prime the decoder
_MAX_SILENT_AMPLITUDE = 1e-4
_MIN_MIX_ENERGY = 0.25  # relative to a mix of uncorrelated channels; less indicates phase cancellation


def _mix_to_mono(channels: np.ndarray) -> np.ndarray:
    """Return the mean of (channels, samples). If they cancel, those in antiphase to the loudest are inverted first."""
    mix = channels.mean(axis=0)
    energies = np.einsum("cs,cs->c", channels, channels)
    if mix @ mix >= _MIN_MIX_ENERGY * energies.sum() / len(channels) ** 2:
        return mix
    is_antiphase = channels @ channels[energies.argmax()] < 0
    return np.where(is_antiphase[:, None], -channels, channels).mean(axis=0)


def read_window(track: Track, start: float, sample_count: int, sample_rate: int) -> np.ndarray:
    """Return up to `sample_count` mono samples from the playback time `start`. Damaged packets are skipped."""
    chunks = []  # each (channels, samples); the channel count of a broadcast may change midway
    count = 0
    resampler = None
    input_format = None
    for packet in track.read_packets_from(start - _PREROLL_SECONDS):
        with suppress_ffmpeg_errors():
            for frame in packet.decode():
                if resampler is None or input_format != (frame.format.name, frame.layout.name, frame.sample_rate):
                    input_format = (frame.format.name, frame.layout.name, frame.sample_rate)
                    resampler = av.AudioResampler("fltp", frame.layout, sample_rate)
                skip = 0 if count or frame.time is None else max(round((start - frame.time) * sample_rate), 0)
                for output in resampler.resample(frame):
                    planes = [np.frombuffer(plane, np.float32, output.samples)[skip:] for plane in output.planes]
                    chunks.append(np.array(planes))
                    count += len(planes[0])
        if count >= sample_count:
            break
    mixes = [_mix_to_mono(np.concatenate(list(group), axis=1)) for _, group in itertools.groupby(chunks, len)]
    if not mixes:
        return np.empty(0, np.float32)
    return np.nan_to_num(np.concatenate(mixes)[:sample_count], posinf=0, neginf=0)


def decode_windows(track: Track, sound: Sound, sample_rate: int, part: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the non-silent (windows, samples) and their intervals, or None. Short audio repeats to fill a window."""
    duration = track.end - track.start
    sample_count = round(sound.seconds * sample_rate)
    window_count = count_samples(sound, duration, track.rate)
    max_start = max(duration - sound.seconds, 0)
    windows = {}
    for index in itertools.chain(*split_into_parts(sound, window_count)[part : part + 1]):
        start = min(max((index + 0.5) * duration / window_count - sound.seconds / 2, 0), max_start)
        window = read_window(track, track.start + start, sample_count, sample_rate)
        if len(window) and np.abs(window).max() > _MAX_SILENT_AMPLITUDE:
            windows[index] = np.resize(window, sample_count)
    if not windows:
        return None
    return np.stack(list(windows.values())), compute_intervals(track.start, track.end, window_count, list(windows))
