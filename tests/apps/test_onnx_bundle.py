"""The ONNX bundle: its script gives the run's scores with three libraries, and every built-in network exports."""

import ast
import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import av
import numpy as np
import pytest
import torch

import pipeline
from pipeline.apps.onnx_bundle import contents, graphs, runtime, vendoring
from pipeline.encoders import kernels, p3d, siglip, spectra, vgg, whisper, xclip
from pipeline.encoders.encoder import Encoder
from pipeline.encoders.runner import EncoderRunner
from pipeline.errors import InputError
from pipeline.media.sampling import Pictures, Sound
from tests.support import projects

LIBRARIES = {"av", "numpy", "onnxruntime"}
ENCODERS = """
import torch
from pipeline.encoders.encoder import Encoder
from pipeline.media.sampling import Pictures, Sound

class Spectrum(torch.nn.Module):
    def forward(self, spectra):
        return spectra.mean(2)

def load_color_encoder(settings):
    return Encoder(torch.nn.AvgPool2d(16), Pictures(settings.frames, 32, 32, resize=32))

def load_pitch_encoder(settings):
    return Encoder(Spectrum(), Sound(2, 1, "whisper", rate=8000, argument="20"))
"""
# Runs a script with every import refused, except those of the standard library, LIBRARIES and the bundle.
RESTRICTED_RUNNER = f"""
import runpy, sys
class Blocker:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in {{*sys.stdlib_module_names, *{LIBRARIES}, "{vendoring.RUNTIME_PACKAGE}"}}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Blocker())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def write_long_video(path):
    """Write 80 seconds whose color changes after 70."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 2, width=64, height=48)
        for index in range(160):
            pixels = np.full((48, 64, 3), 60, np.uint8)
            pixels[..., int(index >= 140)] = 185
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx")
    job = projects.create_video_project(directory, 18)
    (directory / "encoders.py").write_text(ENCODERS)
    job.write_text(job.read_text().replace("frames: 1", "every: 0.5") + "  text: false\n")
    write_long_video(directory / "videos/long.mp4")
    pipeline.run(job)
    weights = json.loads((directory / "out/model/model.json").read_text())["weights"]
    thresholds = {"red": {"threshold": 0.001}, "green": {"threshold": None}}
    (directory / "out/model/thresholds.json").write_text(json.dumps({"weights": weights, "concepts": thresholds}))
    pipeline.bundle(directory / "out", directory / "made", onnx=True)
    bundle = (directory / "made").rename(directory / "moved é")
    return types.SimpleNamespace(job=job, directory=directory, bundle=bundle)


def run_script(bundle, *arguments):
    command = [sys.executable, "-c", RESTRICTED_RUNNER, bundle / "predict.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=bundle.parent)


def assert_documents_close(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_documents_close(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_documents_close(*pair)
    else:
        assert actual == pytest.approx(expected, abs=1e-3)


def test_the_script_gives_the_scores_of_the_run_and_the_json_of_predict(project, tmp_path):
    projects.write_clip(tmp_path / "silent.mp4", 1, 0, sound=False)
    projects.write_clip(tmp_path / "silent.m4a.mp4", 2, 0)
    (tmp_path / "silent.m4a.mp4").rename(tmp_path / "silent.m4a")  # its separate audio file
    (tmp_path / "broken.mp4").write_text("<html>")
    videos = [tmp_path / "broken.mp4", tmp_path / "silent.mp4", project.directory / "videos"]
    process = run_script(project.bundle, *videos, "--json", "--moments")
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    assert results[0] == {"video": str(videos[0]), "error": "a web page, not a video", "concepts": []}
    assert_documents_close(results, pipeline.predict(project.directory / "out", *videos, moments=True))
    assert_documents_close(results, pipeline.predict(project.bundle, *videos, moments=True))
    assert {row["concept"]: row["threshold"] for row in results[1]["concepts"]} == {
        "red": 0.001,
        "green": None,
        "blue": 0.5,
    }

    run_scores = projects.export_table(project.job, "scores", all=True)
    assert len(results[2:]) == run_scores["id"].n_unique() == 19
    for result in results[2:]:
        video_id = Path(result["video"]).stem
        expected = dict(run_scores.filter(id=video_id)["concept", "score"].rows())
        assert {row["concept"]: row["score"] for row in result["concepts"]} == pytest.approx(expected, abs=0.005)


def test_the_script_reports_bad_input_and_a_damaged_bundle(project, tmp_path):
    process = run_script(project.bundle, "missing.mp4")
    assert (process.returncode, process.stderr) == (2, "error: There is no video at missing.mp4.\n")
    bundle = shutil.copytree(project.bundle, tmp_path / "copy")
    (bundle / "onnx/rgb.onnx").write_text("cut")
    process = run_script(bundle, project.directory / "videos/long.mp4")
    assert process.returncode == 2 and "rgb.onnx is missing or damaged" in process.stderr


def test_a_bundle_has_no_custom_code_and_can_only_predict(project, tmp_path):
    assert not list(project.bundle.rglob("encoders.py"))
    assert "python predict.py" in (project.bundle / "README.md").read_text()
    content = next(project.directory.glob("videos/*v04*.mp4")).read_bytes()
    assert pipeline.predictor(project.bundle)(content)["concepts"][0]["concept"] == "green"
    with pytest.raises(InputError, match="is an ONNX bundle, which can only predict"):
        pipeline.bundle(project.bundle, tmp_path / "again")


def test_a_model_that_cannot_be_exported_leaves_nothing(table, videos, tmp_path):
    with pytest.raises(InputError, match="imported features"):
        pipeline.bundle(table.directory / "out", tmp_path / "bundle", onnx=True)
    with pytest.raises(InputError, match="The rgb encoder 'encoders.py:load_color_encoder' cannot be exported to ONNX"):
        pipeline.bundle(videos.directory / "out", tmp_path / "bundle", onnx=True)  # its control flow depends on data
    projects.pop_encoded_counts(videos.directory)
    assert not list(tmp_path.iterdir())


def test_the_included_modules_import_only_three_libraries_and_parse_as_python_3_11():
    sources = vendoring.collect_sources()
    allowed = {*sys.stdlib_module_names, *LIBRARIES, vendoring.RUNTIME_PACKAGE}
    used_names = set()
    for path, source in sources.items():
        tree = ast.parse(source, feature_version=vendoring.MIN_PYTHON_VERSION)
        modules = [node.module for node in tree.body if isinstance(node, ast.ImportFrom)]
        modules += [alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
        assert {module.partition(".")[0] for module in modules} <= allowed, path
        if "/media/" in path:  # The decoder's process is not covered by RESTRICTED_RUNNER.
            used_names |= {
                node.attr for node in ast.walk(tree) if ast.unparse(node) == f"files.{vars(node).get('attr')}"
            }
    local_files = {}
    exec(sources[f"{vendoring.RUNTIME_PACKAGE}/storage/files.py"], local_files)
    assert "open_file" in used_names and used_names <= local_files.keys()


@pytest.mark.parametrize("sample_rate", [8000, 11_025, 16_000, 44_100, 48_000])
@pytest.mark.parametrize("front_end", ["whisper", "vggish", "waveform"])
def test_the_audio_front_end_matches_that_of_training(front_end, sample_rate):
    sound = Sound(1, 2.5, front_end, argument="80" if front_end == "whisper" else None)
    windows = np.random.default_rng(0).normal(0, 0.1, (2, round(2.5 * sample_rate))).astype(np.float32)
    actual = runtime.apply_front_end(windows, sample_rate, sound, contents.measure_front_end(sound))
    expected = spectra.apply_front_end(windows, sample_rate, sound)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


NETWORKS = {
    "siglip2": (lambda: siglip.VisionTower(128, 1, 16, 4), Pictures(1, 32, 32, 32), "int8"),
    "xclip": (lambda: xclip.VideoTower(128, 1, 16, 5, 2, 64), Pictures(1, 32, 32, 32, length=2), "int8"),
    "whisper-layers": (
        lambda: whisper.WhisperEncoder(128, 8, 2, 50, True),
        Sound(1, 1, "whisper", argument="8"),
        "int8",
    ),
    "vgg": (lambda: vgg.build_convolutions(3, (96, 96)), Pictures(1, 8, 8, 8), "float32"),
    "p3d": (lambda: p3d.P3d((1, 1, 1, 1)), Pictures(1, 32, 32, 32, length=16), "float32"),
}


def create_encoder(name):
    torch.manual_seed(0)
    build, sampling, _ = NETWORKS[name]
    return Encoder(build().eval().requires_grad_(False), sampling)


def measure_error(encoder, graph, weight_limit):
    """Return the relative error of `graph` on random samples, against the product's runner in float32."""
    generator = np.random.default_rng(1)
    sampling = encoder.sampling
    if isinstance(sampling, Pictures):
        samples = generator.integers(0, 256, (3, sampling.length, sampling.height, sampling.width, 3), np.uint8)
    else:
        samples = spectra.apply_front_end(generator.normal(0, 0.2, (3, 16_000)).astype("f4"), 16_000, sampling)
    actual = runtime.run_session(runtime.create_session(graph.content, weight_limit), samples)
    [expected] = EncoderRunner(encoder, torch.device("cpu")).encode_samples([samples])
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_small_instance_of_each_built_in_network_exports(name):
    encoder = create_encoder(name)
    graph = graphs.export_graph(encoder, allow_int8=True)
    assert graph.precision == NETWORKS[name][2]
    assert measure_error(encoder, graph, graphs.get_weight_limit()) < (0.03 if graph.precision == "int8" else 0.002)


def test_weights_of_8_bits_do_not_saturate_on_any_cpu(monkeypatch):
    monkeypatch.setattr(kernels, "get_weight_limit", lambda: 127)  # as on a machine with VNNI
    layer = torch.nn.Linear(8 * 8 * 3, 512).requires_grad_(False)
    layer.weight.fill_(1)
    network = torch.nn.Sequential(torch.nn.Flatten(), layer)
    encoder = Encoder(network, Pictures(1, 8, 8, 8), mean=(-9, -9, -9))  # Every input is near the maximum.
    graph = graphs.export_graph(encoder, allow_int8=True)
    assert graph.precision == "int8" and measure_error(encoder, graph, 127) < 0.005
