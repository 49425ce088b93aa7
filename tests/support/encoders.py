"""Trivial encoders. Each project has a copy of this file, and each encoder logs its item count to a file beside it."""

import time
from pathlib import Path

import torch

from pipeline.encoders.encoder import Encoder
from pipeline.media.sampling import Pictures, Sound

PROJECT_DIRECTORY = Path(__file__).parent


class LoggingNetwork(torch.nn.Module):
    def __init__(self, name, compute):
        super().__init__()
        self.log = PROJECT_DIRECTORY / f"{name}.log"
        self.compute = compute

    def forward(self, x):
        item_count = int((x != 0).flatten(1).any(1).sum())  # excludes the all-zero input that probes an encoder
        with self.log.open("a") as log:
            log.write("x" * item_count)
        if item_count:
            (PROJECT_DIRECTORY / f"ran-on.{x.device.type}").touch()
        time.sleep(0.3 * item_count * (PROJECT_DIRECTORY / "slow").exists())
        while (PROJECT_DIRECTORY / "blocked").exists() and len(self.log.read_text()) > 20:
            time.sleep(0.1)
        return self.compute(x)


def load_color_encoder(settings):
    if (PROJECT_DIRECTORY / "unloadable").exists():
        raise OSError("the weights are missing")
    if (PROJECT_DIRECTORY / "out-of-memory").exists():
        raise RuntimeError("out of memory")
    network = LoggingNetwork("rgb", lambda frames: torch.nn.functional.adaptive_avg_pool2d(frames, 2).flatten(1))
    return Encoder(network, Pictures(settings.frames, 32, 32, resize=32), mean=(0, 0, 0), std=(1, 1, 1))


def load_pitch_encoder(settings):
    network = LoggingNetwork("audio", lambda sound: torch.fft.rfft(sound).abs()[:, :4000].unflatten(1, (8, -1)).mean(2))
    return Encoder(network, Sound(1, 1, "pipeline.encoders.spectra:waveform"))
