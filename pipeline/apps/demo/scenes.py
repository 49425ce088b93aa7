"""Renders the demo's videos. A `_draw` function maps seconds `t` and random `params` in [0, 1) to a foreground mask."""

from collections.abc import Callable
from pathlib import Path

import av
import numpy as np

_HEIGHT = 144
_WIDTH = 192
_FPS = 12
_SAMPLE_RATE = 16_000
_Y, _X = np.mgrid[:_HEIGHT, :_WIDTH] / _HEIGHT
_X -= _X.mean()
_Y -= _Y.mean()


def _draw_ball(t: float, params: np.ndarray) -> np.ndarray:
    x = _X - ((params[0] - 0.5) * 0.6 + 0.2 * np.sin(t + 6 * params[1]))
    y = _Y - (0.3 - 0.55 * abs(np.sin(3 * t + 6 * params[2])))
    return np.maximum(1 - np.hypot(x, y) ** 2 / (0.1 + 0.08 * params[3]) ** 2, 0) ** 0.3 + 0.6 * (_Y > 0.44)


def _draw_wheel(t: float, params: np.ndarray) -> np.ndarray:
    x = _X - (params[0] - 0.5) * 0.3
    y = _Y - (params[1] - 0.5) * 0.15
    radius = np.hypot(x, y) / (0.3 + 0.12 * params[2])
    spokes = np.sin(int(6 + 8 * params[3]) * (np.arctan2(y, x) + 2 * t)) > 0.7
    return (radius < 1) * (spokes | (radius > 0.85) | (radius < 0.15))


def _draw_fireworks(t: float, params: np.ndarray) -> np.ndarray:
    mask = np.zeros_like(_X)
    for burst in range(3):
        x = _X - (params[burst] - 0.5)
        y = _Y - (params[burst + 3] - 0.6) * 0.6
        age = (t * 0.7 + params[burst + 1]) % 1
        mask += np.exp(-(((np.hypot(x, y) - 0.05 - 0.3 * age) / 0.05) ** 2)) * (np.sin(22 * np.arctan2(y, x)) > 0.5)
    return mask


def _draw_rain(t: float, params: np.ndarray) -> np.ndarray:
    column = np.floor((_X + (params[0] - 0.5) * 0.6 * _Y) * 90)
    return ((_Y * 2 - 3 * t + np.sin(column * 91.7) * 43.7) % 1 < 0.2 + 0.15 * params[1]) * (column % 3 == 0)


def _draw_waves(t: float, params: np.ndarray) -> np.ndarray:
    depth = _Y + 0.04 * np.sin((8 + 8 * params[0]) * _X + 3 * t)
    return (depth > (params[1] - 0.8) * 0.4) * (0.65 + 0.35 * np.sin((30 + 20 * params[2]) * depth - 4 * t))


def _draw_clock(t: float, params: np.ndarray) -> np.ndarray:
    radius = np.hypot(_X, _Y) / (0.33 + 0.12 * params[0])
    angle = np.arctan2(_Y, _X)
    lines = (radius > 0.8) & (np.cos(12 * angle) > 0.9)
    for hand_angle, length in ((6 * params[1], 0.5), (6 * params[2] + int(t), 0.75)):
        offset = angle - hand_angle
        lines |= (np.cos(offset) > 0) & (abs(np.sin(offset)) * radius < 0.05) & (radius < length)
    return (radius < 1) & ~lines


def _generate_pulses(t: np.ndarray, frequency: float, decay: float) -> np.ndarray:
    return np.exp(-decay * (t * frequency % 1))


# Per concept: its `_draw` function, and a function from sample times and white noise to its waveform.
SCENES: dict[str, tuple[Callable[[float, np.ndarray], np.ndarray], Callable[[np.ndarray, np.ndarray], np.ndarray]]] = {
    "bouncing ball": (_draw_ball, lambda t, noise: np.sin(900 * t) * _generate_pulses(t, 1, 9)),
    "spinning wheel": (_draw_wheel, lambda t, noise: np.sin(2500 * t + 30 * np.sin(25 * t))),
    "fireworks": (_draw_fireworks, lambda t, noise: noise * _generate_pulses(t, 0.7, 6)),
    "rain": (_draw_rain, lambda t, noise: np.diff(noise, prepend=0) / 3),
    "ocean waves": (_draw_waves, lambda t, noise: np.convolve(noise, np.ones(30) / 8, "same") * np.sin(t) ** 2),
    "ticking clock": (_draw_clock, lambda t, noise: np.sin(14_000 * t) * _generate_pulses(t, 2, 60)),
}


def render_video(path: Path, concepts: list[str], seed: int, seconds: float = 3.0, sound: bool = True) -> None:
    """Write a video that shows each of `concepts` for `seconds`. The audio is that of the first concept."""
    rng = np.random.default_rng(seed)
    params = rng.random(8)
    top_color, bottom_color = rng.uniform(0, 110, (2, 3))
    foreground = rng.uniform(140, 255, 3)
    background = top_color + (bottom_color - top_color) * (_Y[..., None] + 0.5)
    frames_per_scene = round(seconds * _FPS)
    with av.open(str(path), "w") as file:
        video = file.add_stream("libx264", _FPS, {"preset": "veryfast", "g": str(_FPS)}, width=_WIDTH, height=_HEIGHT)
        audio = file.add_stream("aac", _SAMPLE_RATE, layout="mono") if sound else None
        for index in range(frames_per_scene * len(concepts)):
            draw_scene, _ = SCENES[concepts[index // frames_per_scene]]
            mask = np.clip(draw_scene(index / _FPS, params), 0, 1)[..., None]
            pixels = (background + (foreground - background) * mask).astype(np.uint8)
            file.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(video.encode())
        if audio:
            _, synthesize_audio = SCENES[concepts[0]]
            times = np.arange(round(seconds * _SAMPLE_RATE)) / _SAMPLE_RATE * rng.uniform(0.8, 1.25)
            noise = rng.uniform(-1, 1, len(times))
            waveform = 0.5 * synthesize_audio(times, noise) + 0.02 * noise[::-1]
            frame = av.AudioFrame.from_ndarray(waveform[None].astype("f4"), "fltp", "mono")
            frame.sample_rate = _SAMPLE_RATE
            file.mux([*audio.encode(frame), *audio.encode()])
