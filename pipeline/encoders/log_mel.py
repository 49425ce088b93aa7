"""Log-mel spectrograms from given (bands, frequencies) filters, in NumPy alone. An ONNX bundle includes this module."""

import numpy as np

_WINDOW_LENGTH = 400
_HOP_LENGTH = 160


def _compute_magnitudes(windows: np.ndarray, fft_size: int) -> np.ndarray:
    """Return the magnitude of the short-time Fourier transform, as (windows, frequencies, frames)."""
    frames = np.lib.stride_tricks.sliding_window_view(windows, _WINDOW_LENGTH, axis=1)[:, ::_HOP_LENGTH]
    periodic_hann = np.hanning(_WINDOW_LENGTH + 1)[:-1]
    return np.abs(np.fft.rfft(frames * periodic_hann, fft_size)).astype(windows.dtype).transpose(0, 2, 1)


def compute_whisper_spectrogram(windows: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Return Whisper's input, as (windows, bands, frames)."""
    padded = np.pad(windows, ((0, 0), (_WINDOW_LENGTH // 2,) * 2), "reflect")
    power = _compute_magnitudes(padded, _WINDOW_LENGTH)[..., :-1] ** 2
    level = np.log10(np.maximum(filters @ power, 1e-10))
    return (np.maximum(level, level.max(axis=(1, 2), keepdims=True) - 8) + 4) / 4


def compute_vggish_spectrogram(windows: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Return VGGish's input, as (patches, 96 frames, 64 bands)."""
    frames = np.log(filters @ _compute_magnitudes(windows, 512) + 0.01).transpose(0, 2, 1)
    return frames[:, : frames.shape[1] // 96 * 96].reshape(-1, 96, 64)


SPECTROGRAMS = {"whisper": compute_whisper_spectrogram, "vggish": compute_vggish_spectrogram}  # by front end
