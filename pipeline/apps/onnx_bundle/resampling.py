"""Resampling in NumPy alone, with a frequency response that was measured from the resampler that training used."""

import numpy as np


def resample_windows(windows: np.ndarray, input_rate: int, output_rate: int, gains: np.ndarray) -> np.ndarray:
    """Return (windows, samples) at `output_rate`, followed by at least a second of silence unless the rates are equal.

    `gains` is the response at evenly spaced frequencies, from 0 to half of the lower rate.
    """
    if input_rate == output_rate:
        return windows
    seconds = windows.shape[1] // input_rate + 2  # The padding keeps the end from wrapping around to the start.
    bin_count = seconds * min(input_rate, output_rate) // 2 + 1
    spectrum = np.fft.rfft(windows, seconds * input_rate)[:, :bin_count]
    spectrum *= np.interp(np.linspace(0, 1, bin_count), np.linspace(0, 1, len(gains)), gains) * output_rate / input_rate
    return np.fft.irfft(spectrum, seconds * output_rate).astype(np.float32)
