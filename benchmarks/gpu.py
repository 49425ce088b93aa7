"""The whole `webly run` on web videos, each encoder against eager PyTorch, and training. Without a GPU it uses the CPU.

The encoders are compared with random weights. The whole run loads the default models from the cache.
"""

import copy
import statistics

import numpy as np
import torch

from benchmarks import synthetic, train_step, whole_run
from benchmarks.timing import SMOKE_SIZE, time_call
from pipeline.encoders import p3d, siglip, vgg, vggish, whisper, xclip
from pipeline.encoders.encoder import Encoder
from pipeline.encoders.runner import EncoderRunner
from pipeline.media.sampling import Pictures, Sound
from pipeline.training.distributed import DistributedContext
from pipeline.training.fit import fit_model
from pipeline.training.settings import TrainSettings

_SOUND = Sound(3, 10, "")
# name: (constructor, sampling, shape of one video's input)
_ENCODERS = {
    "siglip2": (siglip.VisionTower, Pictures(4, 224, 224, 224), (4, 1, 224, 224, 3)),
    "vgg16": (vgg.Vgg16, Pictures(16, 224, 224, 256), (16, 1, 224, 224, 3)),
    "xclip": (xclip.VideoTower, Pictures(2, 224, 224, 224, 8), (2, 8, 224, 224, 3)),
    "whisper": (lambda: whisper.WhisperEncoder(pool_layers=True), _SOUND, (3, 80, 1000)),
    "p3d199": (lambda: p3d.P3d(p3d.BLOCKS["p3d199"]), Pictures(2, 160, 160, 182, 16), (2, 16, 160, 160, 3)),
    "vggish": (vggish.Vggish, _SOUND, (30, 96, 64)),
}
_SMOKE_ENCODERS = {"whisper": (lambda: whisper.WhisperEncoder(depth=1), _SOUND, (1, 80, 100))}


def _create_random_encoder(create_network, sampling):
    network = create_network().eval().requires_grad_(False)
    if isinstance(network, vgg.Vgg16 | vggish.Vggish):  # With default initialization all outputs would be equal.
        for weight in (parameter for parameter in network.parameters() if parameter.ndim > 1):
            torch.nn.init.kaiming_normal_(weight)
    return Encoder(network, sampling)


@torch.inference_mode()
def _encode_eagerly(encoder, network, videos, device):
    x = torch.from_numpy(np.concatenate(videos))
    if x.dtype == torch.uint8:
        x = (x.to(device) / 255 - torch.tensor(encoder.mean, device=device)) / torch.tensor(encoder.std, device=device)
        x = x.movedim(-1, -3).squeeze(1).contiguous()
    x = x.to(device, next(network.parameters()).dtype)
    return network(x).float().unflatten(0, (len(videos), -1)).mean(1).cpu()


def _compare_encoder(encoder, input_shape, device, size):
    video_count, repeat_count = (max(int(16 * size), 1), 7) if device.type == "cuda" else (1, 1)

    def measure_seconds(function, *arguments):
        return statistics.median(time_call(function, *arguments) for _ in range(repeat_count))

    generator = np.random.default_rng(0)
    if isinstance(encoder.sampling, Pictures):
        videos = list(generator.integers(256, size=(video_count, *input_shape), dtype=np.uint8))
    else:
        videos = list(generator.standard_normal((video_count, *input_shape), np.float32))
    eager_network = copy.deepcopy(encoder.network).to(device)
    runner = EncoderRunner(encoder, device, EncoderRunner.compute_calibration(encoder, device, videos * 4))
    expected = _encode_eagerly(encoder, eager_network, videos, device)
    cosine = float(torch.cosine_similarity(torch.from_numpy(runner(videos)), expected).min())
    runner_seconds = measure_seconds(runner, videos)
    ratio = measure_seconds(_encode_eagerly, encoder, eager_network, videos, device) / runner_seconds
    result = {"ratio": ratio, "videos_per_s": video_count / runner_seconds, "precision": runner.precision}
    if device.type == "cuda":  # A CPU's float16 is far slower than its float32.
        float16_seconds = measure_seconds(_encode_eagerly, encoder, eager_network.half(), videos, device)
        result["ratio_to_float16"] = float16_seconds / runner_seconds
    return result | {"cosine": cosine}


def _compare_auto_training(device, video_count):
    """Return the whole learner's time on `device`, against that on the CPU."""
    loader = train_step.create_learner([synthetic.generate_videos(video_count, 0)]).loader
    weights = []

    def train_model(training_device):
        result = fit_model(loader.data, loader.source, TrainSettings(), DistributedContext(device=training_device))
        weights.append(result.classifier.weight.ravel())

    device_seconds = time_call(train_model, device)
    cpu_seconds = time_call(train_model, torch.device("cpu"))
    return {"ratio": cpu_seconds / device_seconds, "seconds": device_seconds, "cosine": np.corrcoef(*weights)[0, 1]}


def run_benchmark(output_directory, size):
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if has_gpu else "cpu")
    results = whole_run.compare_runs(output_directory, size, device.type)
    encoders = _ENCODERS if size > SMOKE_SIZE else _SMOKE_ENCODERS
    for name, (create_network, sampling, input_shape) in encoders.items():
        results[name] = _compare_encoder(_create_random_encoder(create_network, sampling), input_shape, device, size)
    if size > SMOKE_SIZE:
        results["auto"] = _compare_auto_training(device, max(int((100_000 if has_gpu else 4000) * size), 200))
        results["train-step"] = train_step.compare_steps(8 * train_step.BATCH_SIZE, device.type)[0]
    agree = all(
        result.get("cosine", 1) >= 0.99 and result.get("relative_difference_of_weights", 0) < 0.01
        for result in results.values()
    )
    device_name = torch.cuda.get_device_name() if has_gpu else "no GPU: these figures are of the CPU"
    worst_ratio = min(result["ratio"] for result in results.values())
    return {"ratio": worst_ratio, "agree": agree, "device": device_name} | results
