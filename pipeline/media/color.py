"""Conversion of a frame from its color space to the 8-bit sRGB that the encoders were trained on."""

import functools

import av
import numpy as np
from av.video.reformatter import VideoReformatter

# The code points of ITU-T H.273.
_PQ = 16
_HLG = 18
_UNSPECIFIED = 2
_BT2020 = 9  # as primaries, and as a matrix
_YCGCO = 8
_SCALER_MATRICES = {0, 1, 2, 4, 5, 6, 7, 9}  # FFmpeg's scaler rejects the others.
_FULL_RANGE = 2

_REFERENCE_WHITE_NITS = 203
_KNEE = 0.8  # the fraction of reference white above which highlights are compressed
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_SRGB = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]], np.float32)
_GAMMA = 2.2


def _needs_tone_mapping(frame: av.VideoFrame) -> bool:
    return frame.color_trc in (_PQ, _HLG) or frame.color_primaries == _BT2020


def is_standard_color(frame: av.VideoFrame) -> bool:
    """Return whether FFmpeg's scaler alone converts `frame` correctly."""
    return frame.colorspace in _SCALER_MATRICES and not _needs_tone_mapping(frame)


@functools.cache
def _build_linearization_table(transfer: int) -> np.ndarray:
    """Return the linear intensity of each 16-bit signal. 1 is the peak for HLG, and otherwise reference white."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        linear = nits / _REFERENCE_WHITE_NITS
    elif transfer == _HLG:
        linear = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        linear = signal**_GAMMA
    return linear.astype(np.float32)


def _compress_highlights(linear: np.ndarray) -> np.ndarray:
    """Map all intensities below 1. The channels of a pixel share one factor, which preserves its hue."""
    peak = np.maximum(np.maximum(linear[..., 0], linear[..., 1]), np.maximum(linear[..., 2], _KNEE))
    excess = (peak - _KNEE) / (1 - _KNEE)
    compressed = _KNEE + (1 - _KNEE) * excess / (1 + excess)
    return linear * (compressed / peak)[..., None]


def _tone_map(signal: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Convert 16-bit RGB with the transfer function and primaries of `frame` to sRGB in [0, 1]."""
    linear = _build_linearization_table(frame.color_trc)[signal]
    if frame.color_trc == _HLG:  # for a display of 1,000 nits
        linear *= 1000 / _REFERENCE_WHITE_NITS * (linear @ _BT2020_LUMINANCE)[..., None] ** 0.2
    if frame.color_primaries in (_BT2020, _UNSPECIFIED):  # HDR defaults to BT.2020.
        linear = np.maximum(linear @ _BT2020_TO_SRGB.T, 0)
    if frame.color_trc in (_PQ, _HLG):
        linear = _compress_highlights(linear)
    return np.minimum(linear, 1) ** (1 / _GAMMA)


def _convert_ycgco(planes: np.ndarray, is_full_range: bool) -> np.ndarray:
    """Convert 8-bit `planes` of shape (3, height, width) to RGB in [0, 1]."""
    pixels = np.moveaxis(planes, 0, -1).astype(np.float32)
    black = (0, 128, 128) if is_full_range else (16, 128, 128)
    extent = (255, 255, 255) if is_full_range else (219, 224, 224)
    return np.clip((pixels - black) / extent @ _YCGCO_TO_RGB.T, 0, 1)


def convert_to_rgb(scaler: VideoReformatter, frame: av.VideoFrame, size: tuple[int, int], method: str) -> np.ndarray:
    """Return `frame` scaled to `size`, which is (width, height), as uint8 of shape (height, width, 3)."""

    def scale_frame(pixel_format: str) -> np.ndarray:
        return scaler.reformat(frame, *size, pixel_format, interpolation=method, threads=1).to_ndarray()

    if is_standard_color(frame):
        return scale_frame("rgb24")
    matrix = frame.colorspace
    if matrix not in _SCALER_MATRICES:  # Substitute the closest supported matrix.
        frame.colorspace = _BT2020 if _needs_tone_mapping(frame) else _UNSPECIFIED
    if matrix == _YCGCO:
        rgb = _convert_ycgco(scale_frame("yuv444p"), frame.color_range == _FULL_RANGE)
        signal = np.rint(rgb * 65535).astype(np.uint16)
    else:
        signal = scale_frame("rgb48le")
    frame.colorspace = matrix  # Another modality may use the same frame.
    rgb = _tone_map(signal, frame) if _needs_tone_mapping(frame) else signal / 65535
    return np.rint(rgb * 255).astype(np.uint8)
