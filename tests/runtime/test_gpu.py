"""Comparisons of a real GPU with the CPU. test_device.py checks the same code on a fake device."""

import numpy as np
import pytest
import torch
from polars.testing import assert_frame_equal

from pipeline.encoders.runner import EncoderRunner
from pipeline.models.normalizer import Normalizer, Scaling
from pipeline.stages.features.extracted import MAX_IN_PROCESS_VIDEOS
from pipeline.training.baselines.self_paced import SelfPacedLearner
from pipeline.training.distributed import DistributedContext
from pipeline.training.fit import fit_model
from pipeline.training.loader import DataLoader
from pipeline.training.settings import TrainSettings
from tests.runtime.test_device import LEARNERS, create_encoder, create_problem, generate_frames
from tests.support import corpora, projects
from tests.support.fake_cuda import CUDA

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("kind", "settings"), LEARNERS)
def test_a_learner_matches_the_cpu_model(kind, settings):
    arguments = create_problem(kind, settings)
    np.testing.assert_allclose(
        fit_model(*arguments, DistributedContext(device=CUDA)).classifier.weight,
        fit_model(*arguments).classifier.weight,
        atol=0.02,
    )


def test_a_step_of_mmco_never_synchronizes():
    corpus = corpora.generate_corpus(0, videos=1000)
    normalizer = Normalizer({name: Scaling.fit(values) for name, values in corpus.features.items()})
    loader = DataLoader(corpus.data, corpus.read_blocks, DistributedContext(device=CUDA), normalizer, 1000)
    learner = SelfPacedLearner(loader, TrainSettings(method="mmco", hidden=8, batch_size=100))
    before = learner.heads["concat"].parameters[0].clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in loader.iterate_steps(0, 100):
            learner.take_step(batch, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(learner.heads["concat"].parameters[0], before)


@pytest.mark.parametrize(
    ("calibration", "precision", "tolerance"), [(None, "float32", 1e-5), ({"ranges": {}}, "float16", 5e-3)]
)
def test_an_encoder_matches_the_cpu_vectors(calibration, precision, tolerance):
    runner = EncoderRunner(create_encoder(), CUDA, calibration)
    videos = generate_frames(300)
    on_gpu = runner(videos)
    on_cpu = EncoderRunner(create_encoder(), torch.device("cpu"))(videos)
    assert runner.precision == precision
    assert np.linalg.norm(on_gpu - on_cpu) < tolerance * np.linalg.norm(on_cpu)  # TF32 would be off by 3e-4


def test_ray_actors_and_training_match_the_cpu_scores(tmp_path):
    scores = {}
    for gpus in (0, 1):
        job = projects.create_video_project(tmp_path / str(gpus), MAX_IN_PROCESS_VIDEOS + 2)
        run = projects.run_webly("run", job, f"resources.gpus={gpus}", "train.workers=1", "features.text=false")
        assert run.returncode == 0, run.stderr
        assert {path.suffix for path in job.parent.glob("ran-on.*")} == {".cuda" if gpus else ".cpu"}
        scores[gpus] = projects.export_table(job, "scores", "features.text=false")
    assert_frame_equal(scores[1], scores[0], abs_tol=0.01)
