"""GPU code paths, on a fake device that raises the errors that CUDA would."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch

from pipeline.data.feature_store import gpu_scoring
from pipeline.encoders import siglip
from pipeline.encoders.encoder import Encoder
from pipeline.encoders.runner import EncoderRunner
from pipeline.errors import WeblyError
from pipeline.media.sampling import Pictures
from pipeline.models.model import Branch, Model
from pipeline.models.normalizer import Normalizer, Scaling
from pipeline.models.timeline import Segments
from pipeline.runtime import device
from pipeline.runtime.settings import Resources
from pipeline.training.baselines.self_paced import SelfPacedLearner
from pipeline.training.distributed import DistributedContext
from pipeline.training.fit import fit_model
from pipeline.training.loader import DataLoader
from pipeline.training.normalization import DeviceNormalizer
from pipeline.training.settings import TrainSettings
from tests.support import corpora
from tests.support.fake_cuda import CUDA, use_fake_cuda


def test_the_fake_device_rejects_mixed_devices_and_numpy():
    with use_fake_cuda():
        on_gpu = torch.ones(3, device=CUDA) * 2
        assert on_gpu.device == CUDA and on_gpu.cpu().numpy().tolist() == [2, 2, 2]
        with pytest.raises(RuntimeError, match="same device"):
            on_gpu + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            on_gpu.numpy()


LEARNERS = [("tiny", {}), ("plain", {}), ("named", {}), ("segments", {}), ("segments", {"method": "mmco", "epochs": 7})]
LEARNERS += [
    ("plain", {"method": name, "recipe": "paper", "hidden": 8, "epochs": 7}) for name in ("mmco", "well", "hnm")
]


def create_problem(kind, settings):
    """Return the arguments of `fit_model`."""
    if kind in ("tiny", "plain"):
        videos, concepts = (20, 2) if kind == "tiny" else (300, 6)
        corpus = corpora.generate_corpus(0, videos, concepts, noise=0.2, signal=1.2)
    else:
        corpus = corpora.JointEmbedding(0).create_corpus([0, 1, 2], recall=0.3)
    block = corpus.block
    if kind == "segments":  # each video's own features, and then another's
        features = {"rgb": np.hstack([block.features["rgb"], block.features["rgb"][::-1]]).reshape(2 * len(block), -1)}
        times = np.tile(np.array([[0, 30], [30, 60]], np.float32), (len(block), 1))
        block = dataclasses.replace(block, features=features, segments=Segments(np.full(len(block), 2), times))
    return corpus.data, lambda _: iter([block]), TrainSettings(**settings)


@pytest.mark.parametrize(("kind", "settings"), LEARNERS)
def test_a_learner_gives_the_same_model_on_a_gpu(kind, settings):
    arguments = create_problem(kind, settings)
    with use_fake_cuda() as gpu:
        on_gpu = fit_model(*arguments, DistributedContext(device=CUDA))
    assert gpu.counts["uploads"] > 10
    np.testing.assert_allclose(on_gpu.classifier.weight, fit_model(*arguments).classifier.weight, atol=0.02)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_step_of_mmco_never_synchronizes_and_uploads_its_features_once(world_size):
    corpus = corpora.generate_corpus(0, videos=1000)
    normalizer = Normalizer({name: Scaling.fit(values) for name, values in corpus.features.items()})
    collectives = {name: mock.Mock() for name in ("all_reduce", "all_gather_object", "broadcast_object_list")}
    with use_fake_cuda() as gpu, mock.patch.multiple(torch.distributed, **collectives):
        loader = DataLoader(corpus.data, corpus.read_blocks, DistributedContext(0, world_size, CUDA), normalizer, 1000)
        learner = SelfPacedLearner(loader, TrainSettings(method="mmco", hidden=8, batch_size=100))
        gpu.counts.clear()
        for batch in loader.iterate_steps(0, 100):
            learner.take_step(batch, 0.5)
    assert gpu.counts["waits"] == 0
    assert 1 < gpu.counts["bytes"] / sum(values.nbytes for values in corpus.features.values()) < 1.3
    assert [collective.call_count for collective in collectives.values()] == [2 * 10 * (world_size - 1), 0, 0]


@pytest.mark.parametrize("power", [1.0, 0.5])
def test_the_device_normalizes_as_a_saved_model_does(power):
    raw = np.random.default_rng(0).standard_normal((50, 9), np.float32) * (np.arange(50) % 7 > 0)[:, None]
    normalizer = Normalizer({"a": dataclasses.replace(Scaling.fit(raw, power, True), norm=0.6)})
    np.testing.assert_allclose(
        DeviceNormalizer(normalizer, DistributedContext())({"a": raw}), normalizer({"a": raw}), atol=1e-6
    )


def test_scoring_on_a_gpu_gives_the_same_scores(monkeypatch):
    corpus = corpora.generate_corpus(0, videos=300)
    result = corpus.fit()
    model = Model(list("abcdef"), (Branch(result.normalizer, result.classifier, np.arange(6)),))
    monkeypatch.setattr(gpu_scoring, "get_device", lambda: CUDA)
    with use_fake_cuda() as gpu:
        on_gpu = gpu_scoring.move_to_gpu(model).compute_logits(corpus.features)
    assert gpu.counts["waits"] == 1
    np.testing.assert_allclose(on_gpu, model.compute_logits(corpus.features), atol=1e-4)


def generate_frames(video_count):
    return [
        np.random.default_rng(seed).integers(256, size=(8, 1, 96, 96, 3), dtype=np.uint8) for seed in range(video_count)
    ]


def create_encoder():
    torch.manual_seed(0)
    return Encoder(siglip.VisionTower(64, 1, 32, 9).eval().requires_grad_(False), Pictures(8, 96, 96, 96))


@pytest.mark.parametrize(("calibration", "precision"), [(None, "float32"), ({"ranges": {}}, "float16")])
def test_a_batch_of_videos_is_one_upload_of_bytes_and_one_synchronization_and_float32_is_not_tf32(
    calibration, precision
):
    videos = generate_frames(5)
    with use_fake_cuda() as gpu:
        runner = EncoderRunner(create_encoder(), CUDA, calibration)
        runner(videos)  # which checks the precision
        gpu.counts.clear()
        on_gpu = runner(videos)
    assert gpu.counts == {"uploads": 1, "bytes": sum(video.nbytes for video in videos), "waits": 1}
    assert runner.precision == precision and gpu.float32_precisions == {"ieee"}
    np.testing.assert_allclose(on_gpu, EncoderRunner(create_encoder(), torch.device("cpu"))(videos), atol=0.01)


def test_a_worker_uses_only_the_gpu_that_ray_gave_it_and_names_one_that_it_cannot_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setattr(device, "_get_assigned_gpus", list)
    assert device.get_device().type == "cpu"
    monkeypatch.setattr(device, "_get_assigned_gpus", lambda: ["3"])
    with use_fake_cuda(), mock.patch.object(torch.cuda, "set_device"):
        assert device.get_device() == torch.device("cuda", 1)
    driver_error = RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")
    with (
        mock.patch.object(torch.cuda, "set_device", side_effect=driver_error),
        pytest.raises(WeblyError, match="cannot use GPU 3.*too old"),
    ):
        device.get_device()


def test_an_unusable_local_gpu_falls_back_to_the_cpu_unless_the_job_asks_for_gpus(monkeypatch, caplog, request):
    device._open_local_device.cache_clear()
    request.addfinalizer(device._open_local_device.cache_clear)
    monkeypatch.setattr(device, "_get_assigned_gpus", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock(side_effect=RuntimeError("no kernel image is available")))
    assert device.get_device().type == "cpu" and "no kernel image" in caplog.text
    with (
        device.limit_torch_resources(Resources(gpus=1)),
        pytest.raises(WeblyError, match="no kernel image.*resources.gpus=0"),
    ):
        device.get_device()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_without_a_driver_is_an_error_and_no_gpu_falls_back_to_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "_get_assigned_gpus", lambda: ["0"])
    monkeypatch.setattr(device, "_PCI_VENDORS", str(tmp_path / "vendor"))
    (tmp_path / "vendor").write_text("0x8086\n")
    assert device.get_device().type == "cpu"
    (tmp_path / "vendor").write_text("0x10de\n")
    with pytest.raises(WeblyError, match="cannot use GPU 0"):
        device.get_device()
