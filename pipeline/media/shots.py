"""Selection of one frame per shot, where a shot is a run of visually similar frames."""

import numpy as np

_GRID_SIZE = 12  # cells per side
_MAX_STATIC_CHANGE = 6.0  # of 255, in any cell of a static scene
_HISTOGRAM_LEVELS = 4  # per channel


def _compute_descriptors(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's grid of mean colors, and a descriptor that changes more at a cut than under motion."""
    count, height, width, _ = frames.shape
    rows, columns = (np.linspace(0, side - 1, 4 * _GRID_SIZE).astype(int) for side in (height, width))
    pixels = frames[:, rows[:, None], columns]
    grid = pixels.reshape(count, _GRID_SIZE, 4, _GRID_SIZE, 4, 3).mean(axis=(2, 4), dtype=np.float32)
    bins = (pixels // (256 // _HISTOGRAM_LEVELS)).reshape(count, -1, 3) @ _HISTOGRAM_LEVELS ** np.arange(3)
    histogram = np.array([np.bincount(row, minlength=_HISTOGRAM_LEVELS**3) for row in bins]) / bins.shape[1]
    layout = grid.reshape(count, 4, _GRID_SIZE // 4, 4, _GRID_SIZE // 4, 3).mean(axis=(2, 4)).reshape(count, -1) / 255
    return grid.reshape(count, -1), np.hstack([np.sqrt(histogram), layout / 2])


def _find_scene_starts(grid: np.ndarray) -> list[int]:
    """Return the index of the first frame of each static scene."""
    starts = [0]
    for index in range(1, len(grid)):
        if np.abs(grid[index] - grid[starts[-1]]).max() > _MAX_STATIC_CHANGE:
            starts.append(index)
    return starts


def select_shots(
    frames: np.ndarray, times: np.ndarray, max_count: int, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of up to `max_count` of `frames` (count, height, width, 3), and the intervals of their shots.

    Adjacent shots are merged by Ward's criterion, so short or similar ones merge first. `weights` are the frames'
    durations, if those differ.
    """
    grid, descriptors = _compute_descriptors(frames)
    bounds = np.array([*_find_scene_starts(grid), len(frames)])
    weights = np.ones(len(frames), int) if weights is None else weights
    weight_sums = np.append(0, weights.cumsum())
    sums = np.vstack([np.zeros(descriptors.shape[1]), (descriptors * weights[:, None]).cumsum(axis=0)])
    while True:
        sizes = np.diff(weight_sums[bounds])
        means = np.diff(sums[bounds], axis=0) / sizes[:, None]
        if len(sizes) <= max_count:
            break
        costs = np.square(np.diff(means, axis=0)).sum(axis=1) / (1 / sizes[1:] + 1 / sizes[:-1])
        bounds = np.delete(bounds, costs.argmin() + 1)
    indices = []
    for start, end, mean in zip(bounds[:-1], bounds[1:], means, strict=True):
        center_distance = np.abs(np.arange(start, end) - (start + end - 1) / 2)
        indices.append(start + (np.square(descriptors[start:end] - mean).sum(axis=1) + 1e-4 * center_distance).argmin())
    return np.array(indices), np.stack([times[bounds[:-1], 0], times[bounds[1:] - 1, 1]], axis=1)
