import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline.apps.demo.scenes import SCENES, render_video
from pipeline.encoders import kernels, spectra
from pipeline.encoders.encoder import Encoder, load_encoder
from pipeline.encoders.runner import EncoderRunner
from pipeline.encoders.settings import EncoderSettings
from pipeline.media.decode import decode_video
from pipeline.media.sampling import Pictures

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="int8 runs on x86 CPUs")

CPU = torch.device("cpu")
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def decode_samples(path, sampling):
    decoded = decode_video(str(path), {"it": sampling})
    return (
        spectra.apply_front_end(decoded.samples["it"], decoded.sample_rate, sampling)
        if decoded.sample_rate
        else decoded.samples["it"]
    )


def assert_runs_in_int8(name, paths):
    """Assert that int8 is selected and accurate. The last video follows validation, so its output stays int8."""
    encoder = load_encoder(EncoderSettings(encoder=name, frames=1, clips=1, seconds=2))
    videos = [decode_samples(path, encoder.sampling) for path in paths]
    runner = EncoderRunner(encoder, CPU, EncoderRunner.compute_calibration(encoder, CPU, videos[:4]))
    fast = runner(videos[-3:])
    exact = EncoderRunner(encoder, CPU)(videos[-3:])
    assert runner.precision == "int8"
    assert torch.cosine_similarity(torch.from_numpy(fast), torch.from_numpy(exact)).min() >= 0.99
    assert not np.allclose(fast, exact, atol=1e-4)
    assert not np.allclose(exact[0], exact[1], atol=0.01)


@pytest.mark.parametrize("name", ["vgg16", "xclip", "siglip2"])
def test_real_clips_run_in_int8(shared, name):
    assert_runs_in_int8(name, sorted((shared / "data/ucf/videos").iterdir())[:7])


def test_sound_runs_in_int8(tmp_path):
    for seed, concept in enumerate(SCENES):
        render_video(tmp_path / f"{seed}.mp4", [concept], seed, seconds=2)
    assert_runs_in_int8("whisper", sorted(tmp_path.iterdir()))


def test_the_kernel_probe_respects_the_instruction_set_limit():
    assert kernels.get_weight_limit() in (63, 127)
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":
        assert kernels.get_weight_limit() == 63
        assert not kernels.has_bfloat16()


def test_int8_also_runs_limited_to_avx2():
    command = [
        sys.executable,
        "-m",
        "pytest",
        __file__,
        "-q",
        "-k",
        "run_in_int8 and not xclip or sound_runs or kernel_probe",
    ]
    process = subprocess.run(
        command, env=os.environ | AVX2, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


class PrecisionSensitiveNetwork(torch.nn.Module):
    """Gives wrong outputs for a white frame except in float32, and runs out of memory above `max_batch_size`."""

    def __init__(self, max_batch_size=100):
        super().__init__()
        self.layer = torch.nn.Linear(768, 512)
        self.max_batch_size = max_batch_size

    def forward(self, x):
        if len(x) > self.max_batch_size:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes.")
        y = self.layer(x.flatten(1))
        if isinstance(self.layer, torch.nn.Linear) and x.dtype == torch.float32:
            return y
        is_white = x.flatten(1).amin(1, keepdim=True) > 2
        return torch.where(is_white, -y, y)


NOISE = list(np.random.default_rng(0).integers(256, size=(8, 1, 1, 16, 16, 3), dtype=np.uint8))
WHITE = np.full_like(NOISE[0], 255)


def create_runners(max_batch_size=100, calibration=None):
    """Return a runner in the lowest precision, and one in float32."""
    torch.manual_seed(0)
    encoder = Encoder(PrecisionSensitiveNetwork(max_batch_size).requires_grad_(False), Pictures(1, 16, 16, 16))
    return EncoderRunner(encoder, CPU, calibration or {"ranges": {}}), EncoderRunner(encoder, CPU)


def test_a_precision_rejected_on_another_machine_is_still_tried():
    fast, _ = create_runners(calibration={"ranges": {}, "refused": ["int8", "bfloat16"]})
    fast(NOISE)
    assert fast.precision == "int8"


def test_one_outlier_is_computed_in_float32_without_changing_the_precision():
    fast, exact = create_runners()
    features = fast([WHITE, *NOISE])
    np.testing.assert_allclose(features[:1], exact([WHITE]), atol=1e-5)
    assert fast.precision == "int8"
    assert not np.allclose(features[1:], exact(NOISE), atol=1e-4)


def test_repeated_disagreement_falls_back_to_float32_and_returns_no_wrong_feature():
    fast, exact = create_runners()
    for _ in range(8):
        np.testing.assert_allclose(fast([WHITE]), exact([WHITE]), atol=1e-5)
    assert fast.precision == "float32"


def test_out_of_memory_retries_with_smaller_batches():
    limited_runner, _ = create_runners(max_batch_size=3)
    unlimited_runner, _ = create_runners()
    np.testing.assert_allclose(limited_runner(NOISE), unlimited_runner(NOISE), atol=1e-5)
    assert limited_runner.precision == "int8"
