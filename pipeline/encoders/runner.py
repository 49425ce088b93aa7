"""Running an encoder in the lowest precision whose features agree with float32."""

import copy
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from pipeline.encoders import int8, kernels
from pipeline.encoders.encoder import Encoder
from pipeline.media.sampling import Pictures
from pipeline.runtime.device import disable_tf32

_MIN_COSINE_TO_ADOPT = 0.994  # between a precision's features and float32's, on a worker's first videos
_MIN_COSINE_TO_KEEP = 0.99  # on later videos
_CHECK_INTERVAL = 64  # videos
_PASSES_TO_ADOPT = 2
_PASSES_AFTER_FAILURE = 4  # consecutive ones, before checks return to `_CHECK_INTERVAL`
_CHECK_HISTORY_SIZE = 8
_MAX_FAILURES = 3  # in the history, which trigger the fallback to the next precision
_CHECK_VALUE_COUNT = 700_000  # of a video's input: four frames, or one clip
_MIN_CALIBRATION_VIDEOS = 4
_PRECISION_ERRORS = (RuntimeError, AttributeError, TypeError)  # what a network raises in an unsupported precision
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "alloc_failed")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def _subsample_items(items: np.ndarray) -> np.ndarray:
    count = min(max(_CHECK_VALUE_COUNT // items[0].size, 1), len(items))
    return items[((np.arange(count) + 0.5) * len(items) / count).astype(int)]


def _generate_frame(height: int, width: int, random: np.random.Generator) -> np.ndarray:
    """Return overlapping discs of many sizes, plus noise: the dead leaves model of natural images."""
    rows, columns = np.ogrid[:height, :width]
    frame = np.full((height, width, 3), 128.0)
    for index in range(150):
        radius = max(height, width) / (2 + index / 3)
        is_inside = (rows - random.uniform(0, height)) ** 2 + (columns - random.uniform(0, width)) ** 2 < radius**2
        frame[is_inside] = random.uniform(20, 235) + random.normal(0, 25, 3)
    return (frame + random.normal(0, 4, frame.shape)).clip(0, 255).astype(np.uint8)


def generate_example(pictures: Pictures) -> np.ndarray:
    """Return uint8 (items, length, height, width, 3) with at least 3 frames, which are equal on every worker."""
    random = np.random.default_rng(0)
    item_count = -(-3 // pictures.length)
    frames = [_generate_frame(pictures.height, pictures.width, random) for _ in range(item_count * pictures.length)]
    return np.reshape(frames, (item_count, pictures.length, pictures.height, pictures.width, 3))


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(message in str(error).lower() for message in _OUT_OF_MEMORY_MESSAGES)


class _PrecisionMonitor:
    """Tracks one precision's agreement with float32 on this worker, and schedules the checks."""

    def __init__(self) -> None:
        self._history: deque[bool] = deque(maxlen=_CHECK_HISTORY_SIZE)
        self._required_passes = _PASSES_TO_ADOPT  # Every video is checked while this is positive.
        self._pass_count = 0
        self._unchecked_count = 0

    def should_check_next(self) -> bool:
        """Count one video, and return whether to check it."""
        self._unchecked_count += 1
        return self._required_passes > 0 or self._unchecked_count >= _CHECK_INTERVAL

    def record_check(self, cosine: float) -> bool:
        """Record one check, and return whether it passed."""
        has_passed = cosine >= (_MIN_COSINE_TO_KEEP if self._pass_count >= _PASSES_TO_ADOPT else _MIN_COSINE_TO_ADOPT)
        self._history.append(has_passed)
        self._unchecked_count = 0
        self._pass_count += has_passed
        self._required_passes = max(self._required_passes - 1, 0) if has_passed else _PASSES_AFTER_FAILURE
        return has_passed

    def has_failed(self) -> bool:
        return self._history.count(False) >= _MAX_FAILURES


class EncoderRunner:
    """Runs in float32, unless it has a `calibration` from `compute_calibration`.

    Each runner selects its `precision` on its own hardware, from the videos that it encodes.
    """

    def __init__(self, encoder: Encoder, device: torch.device, calibration: dict[str, Any] | None = None) -> None:
        self._sampling = encoder.sampling
        self._device = device
        self._reference = encoder.network.to(device)  # in float32
        for module in self._reference.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                layout = torch.channels_last if isinstance(module, nn.Conv2d) else torch.channels_last_3d
                module.to(memory_format=layout)
        std = torch.tensor(encoder.std, device=device)
        self._pixel_scale = 1 / (255 * std)
        self._pixel_offset = -torch.tensor(encoder.mean, device=device) / std
        self._upload_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ranges = calibration["ranges"] if calibration else {}
        self._untried_precisions = self._list_precisions() if calibration else []
        self._use_next_precision()

    def _list_precisions(self) -> list[str]:
        if self._device.type == "cuda":
            return ["float16"]
        support = {"int8": int8.should_quantize(self._reference, self._ranges), "bfloat16": kernels.has_bfloat16()}
        return [precision for precision, is_supported in support.items() if is_supported]

    def _convert_network(self, precision: str) -> nn.Module:
        if precision in _DTYPES:
            return copy.deepcopy(self._reference).to(_DTYPES[precision])
        example = self._create_batch(generate_example(self._sampling)) if isinstance(self._sampling, Pictures) else None
        return int8.quantize_model(self._reference, self._ranges, example)

    def _use_next_precision(self) -> None:
        """Switch to the next precision to which the network can be converted, or to float32."""
        self._monitor = _PrecisionMonitor()
        self._network = self._reference
        self.precision = "float32"
        while self._untried_precisions and self._network is self._reference:
            precision = self._untried_precisions.pop(0)
            try:
                self._network = self._convert_network(precision)
                self.precision = precision
            except _PRECISION_ERRORS as error:
                if _is_out_of_memory(error):
                    raise

    def _create_batch(self, *arrays: np.ndarray) -> torch.Tensor:
        """Return the concatenated, normalized `arrays` on the device. For a GPU, the one copy is in pinned memory."""
        dtype = torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype
        x = torch.empty(sum(map(len, arrays)), *arrays[0].shape[1:], dtype=dtype, pin_memory=bool(self._upload_stream))
        np.concatenate(arrays, out=x.numpy())
        if self._upload_stream:  # A separate stream overlaps the upload with the previous batch's computation.
            with torch.cuda.stream(self._upload_stream):
                x = x.to(self._device, non_blocking=True)
            torch.cuda.current_stream().wait_stream(self._upload_stream)
            x.record_stream(torch.cuda.current_stream())
        if not isinstance(self._sampling, Pictures):
            return x
        return torch.addcmul(self._pixel_offset, x.float(), self._pixel_scale).movedim(-1, -3).squeeze(1)

    def _run_network(self, network: nn.Module, videos: list[np.ndarray]) -> list[np.ndarray]:
        """Return each video's (items, feature_dim) vectors. The batch size is halved whenever memory runs out."""
        items = [video[index : index + 1] for video in videos for index in range(len(video))]
        batch_size = min(max(1, (40_000_000 if self._upload_stream else 2_500_000) // items[0].size), len(items))
        dtype = torch.float32 if network is self._reference else _DTYPES.get(self.precision, torch.float32)
        while True:
            starts = range(0, len(items), batch_size)
            batches = (self._create_batch(*items[start : start + batch_size]).to(dtype) for start in starts)
            try:
                with disable_tf32():
                    vectors = torch.cat([network(batch).float().flatten(1) for batch in batches]).cpu()
                return [part.numpy() for part in vectors.split([len(video) for video in videos])]
            except (RuntimeError, MemoryError) as error:
                if batch_size == 1 or not _is_out_of_memory(error):
                    raise
            batch_size //= 2

    def _measure_cosine(self, video: np.ndarray) -> float:
        """Return the cosine between the mean features in the current precision and in float32, on a few items."""
        items = _subsample_items(video)
        [actual] = self._run_network(self._network, [items])
        [expected] = self._run_network(self._reference, [items])
        return float(torch.cosine_similarity(torch.from_numpy(actual).mean(0), torch.from_numpy(expected).mean(0), 0))

    def _encode_with_checks(self, videos: list[np.ndarray]) -> list[np.ndarray] | None:
        """Return features in the current precision, or in float32 where a check fails. None means too many failed."""
        needs_float32 = np.zeros(len(videos), bool)
        for index, video in enumerate(videos):
            if self._monitor.should_check_next():
                needs_float32[index] = not self._monitor.record_check(self._measure_cosine(video))
            if self._monitor.has_failed():
                return None
        features = self._run_network(self._network, videos)
        for index, video in enumerate(videos):
            if not needs_float32[index] and not np.isfinite(features[index]).all():
                needs_float32[index] = not self._monitor.record_check(0.0)
            if needs_float32[index]:
                [features[index]] = self._run_network(self._reference, [video])
        return features

    def __call__(self, videos: list[np.ndarray]) -> np.ndarray:
        """Return the mean of each video's sample vectors, as (videos, feature_dim)."""
        return np.stack([vectors.mean(axis=0) for vectors in self.encode_samples(videos)])

    @torch.inference_mode()
    def encode_samples(self, videos: list[np.ndarray]) -> list[np.ndarray]:
        """Return each video's float32 vectors, as (samples, feature_dim)."""
        while self._network is not self._reference:
            try:
                if (features := self._encode_with_checks(videos)) is not None:
                    return features
            except _PRECISION_ERRORS as error:
                if _is_out_of_memory(error):
                    raise
                self._run_network(self._reference, videos)  # This raises if the input is the cause of the error.
            self._use_next_precision()
        return self._run_network(self._reference, videos)

    @classmethod
    @torch.inference_mode()
    def compute_calibration(
        cls, encoder: Encoder, device: torch.device, videos: Iterable[np.ndarray]
    ) -> dict[str, Any]:
        """Return the activation ranges of the network's convolutions on `videos`, which are valid on any machine."""
        subsampled = [_subsample_items(video) for video in videos]
        if len(subsampled) < _MIN_CALIBRATION_VIDEOS:
            return {"ranges": {}}
        runner = cls(encoder, device)
        batch = runner._create_batch(*(video[:: 1 + len(video) // 3] for video in subsampled))
        return {"ranges": int8.measure_ranges(runner._reference, batch)}
