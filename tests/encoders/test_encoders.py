import functools
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score

from pipeline import InputError
from pipeline.apps.demo.scenes import SCENES, render_video
from pipeline.encoders import siglip, spectra, textcnn, vggish, whisper, xclip
from pipeline.encoders.encoder import load_encoder
from pipeline.encoders.runner import EncoderRunner
from pipeline.encoders.settings import EncoderSettings, TextSettings
from pipeline.labeling.imagenet import predict_image_labels
from pipeline.media.decode import decode_video
from pipeline.media.sampling import Pictures, Sound
from tests.support import checkpoints

REFERENCE = json.loads(Path(checkpoints.__file__).with_name("reference_encoders.json").read_text())
CPU = torch.device("cpu")


def compute_relative_error(actual, expected_values):
    return np.abs(np.asarray(actual) - expected_values).max() / np.abs(expected_values).max()


@pytest.mark.parametrize("name", ["p3d63", "p3d199"])
def test_p3d_matches_the_reference_feature(tmp_path, name):
    golden = REFERENCE[name]
    weights = checkpoints.save_checkpoint(tmp_path / "p3d.pth.tar", golden["state_dict"], wrapped=True)
    c, t, h, w = np.indices((3, 16, 160, 160))
    x = checkpoints.generate_weights("clip", (1, *c.shape)) + (t + 1) / 4 * np.sin(
        (c + 1) * h**2 / 2000 + w**2 / 800 + 0.7 * t
    )
    network = load_encoder(EncoderSettings(encoder=name, weights=weights)).network
    assert compute_relative_error(network(torch.from_numpy(x).float().transpose(1, 2))[0], golden["feature"]) < 1e-4
    with pytest.raises(InputError, match="does not fit|deeper"):
        load_encoder(EncoderSettings(encoder="p3d131", weights=weights))


def test_vggish_matches_the_reference_log_mel_and_embedding(tmp_path):
    golden = REFERENCE["vggish"]
    t = np.arange(48_000) / 16_000
    sound = 0.05 * checkpoints.generate_weights("audio", (48_000,)) + 0.5 * np.sin(2 * np.pi * (200 * t + 1100 * t**2))
    encoder = load_encoder(
        EncoderSettings(
            encoder="vggish", seconds=3, weights=checkpoints.save_checkpoint(tmp_path / "v", golden["state_dict"])
        )
    )
    patches = spectra.apply_front_end(sound[None].astype("f4"), 16_000, encoder.sampling)
    for row, expected_values in golden["log_mel_patch0_rows"].items():
        np.testing.assert_allclose(patches[0, int(row)], expected_values, atol=5e-4)
    assert compute_relative_error(encoder.network(torch.from_numpy(patches)), golden["embedding"]) < 1e-4


def test_a_download_is_checked_against_its_hash(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    torch.save({"a": torch.ones(1)}, path := tmp_path / "w-00000000.pth")
    with pytest.raises(InputError, match="invalid hash"):
        vggish.download_weights(path.as_uri())
    path = path.rename(tmp_path / f"w-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")
    assert vggish.download_weights(path.as_uri()) == {"a": 1}


def test_missing_or_unsafe_weights_are_errors(tmp_path):
    with pytest.raises(InputError, match="pseudo-3d-pytorch"):
        load_encoder(EncoderSettings(encoder="p3d199"))
    torch.save({"state_dict": functools.partial(print, "code")}, tmp_path / "code.pth")
    with pytest.raises(InputError, match="not a checkpoint of plain tensors"):
        load_encoder(EncoderSettings(encoder="p3d199", weights=str(tmp_path / "code.pth")))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    for seed, concept in enumerate(SCENES):
        render_video(directory / f"{seed}.mp4", [concept], seed, seconds=2)
    return sorted(map(str, directory.iterdir()))


def decode_samples(path, sampling):
    decoded = decode_video(path, {"it": sampling})
    return (
        spectra.apply_front_end(decoded.samples["it"], decoded.sample_rate, sampling)
        if decoded.sample_rate
        else decoded.samples["it"]
    )


def test_vgg16_features_predict_imagenet_labels(clips):
    encoder = load_encoder(EncoderSettings(encoder="vgg16", frames=1))
    features = EncoderRunner(encoder, CPU)([decode_samples(clips[5], encoder.sampling)])
    assert "clock" in predict_image_labels(features, None, encoder.revision)[0]


def test_whisper_spectra_match_transformers():
    sound = np.random.default_rng(0).normal(0, 0.1, (1, 480_000)).astype("f4")
    expected = transformers.WhisperFeatureExtractor()(sound[0], sampling_rate=16_000).input_features
    np.testing.assert_allclose(spectra.whisper(sound, "80"), expected, atol=1e-3)


SMALL_CONFIG = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
MODEL_CONFIGS = {
    "videomae": (lambda: transformers.VideoMAEConfig(num_frames=4, **SMALL_CONFIG), "VideoMAEImageProcessor"),
    "siglip": (
        lambda: transformers.SiglipConfig(text_config=SMALL_CONFIG, vision_config=SMALL_CONFIG),
        "SiglipImageProcessor",
    ),
    "ast": (lambda: transformers.ASTConfig(**SMALL_CONFIG), "ASTFeatureExtractor"),
    "resnet": (lambda: transformers.ResNetConfig(hidden_sizes=[16, 32], depths=[1, 1]), "ConvNextImageProcessor"),
}


@pytest.mark.parametrize("kind", MODEL_CONFIGS)
def test_a_transformers_model_loads_from_a_directory(tmp_path, clips, kind):
    config, processor = MODEL_CONFIGS[kind]
    transformers.AutoModel.from_config(config()).save_pretrained(tmp_path)
    getattr(transformers, processor)().save_pretrained(tmp_path)
    encoder = load_encoder(EncoderSettings(encoder=str(tmp_path), frames=2))
    assert isinstance(encoder.sampling, Sound) == (kind == "ast")
    assert EncoderRunner(encoder, CPU)([decode_samples(clips[0], encoder.sampling)]).shape == (1, 32)


def test_our_siglip_towers_match_transformers(clips):
    encoder = load_encoder(EncoderSettings(encoder="siglip2", frames=1))
    frames = decode_samples(clips[0], encoder.sampling)
    expected = transformers.AutoModel.from_pretrained(siglip.REPOSITORY).requires_grad_(False)
    picture = expected.vision_model(torch.from_numpy(frames[0]).permute(0, 3, 1, 2) / 127.5 - 1).pooler_output
    assert torch.cosine_similarity(torch.from_numpy(EncoderRunner(encoder, CPU)([frames])), picture) > 0.9999
    tokenizer = transformers.AutoTokenizer.from_pretrained(siglip.REPOSITORY)
    text = expected.text_model(**tokenizer(["ein rotes rad"], padding="max_length", max_length=64, return_tensors="pt"))
    assert torch.cosine_similarity(encoder.prompts(["Ein rotes Rad"]), text.pooler_output) > 0.999


@torch.no_grad()
def test_our_xclip_and_whisper_match_transformers():
    torch.manual_seed(0)
    clip = torch.randn(1, 8, 3, 224, 224)
    sound = torch.randn(1, 80, 3000)
    model = transformers.XCLIPModel.from_pretrained(xclip.REPOSITORY)
    expected = model.mit(model.visual_projection(model.vision_model(clip[0])[1])[None])[1]
    encoder = load_encoder(EncoderSettings(encoder="xclip", clips=None))
    assert compute_relative_error(encoder.network(clip), expected.numpy()) < 1e-4
    expected = transformers.WhisperModel.from_pretrained(whisper.REPOSITORY).encoder(sound)[0].mean(1)
    assert (
        compute_relative_error(load_encoder(EncoderSettings(encoder="whisper")).network(sound), expected.numpy()) < 1e-4
    )


def test_a_hub_model_gets_its_own_preprocessing(clips):
    name = "facebook/dinov2-small"
    encoder = load_encoder(EncoderSettings(encoder=name, frames=1))
    frame = decode_samples(clips[1], Pictures(1, 144, 192, 144))[0, 0]
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(frame, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output
    actual = EncoderRunner(encoder, CPU)([decode_samples(clips[1], encoder.sampling)])
    assert torch.cosine_similarity(torch.from_numpy(actual), expected) > 0.98


def test_the_textcnn_learns_word_meanings_without_leaking_labels():
    """Concept 0 co-occurs with words about music. Concept 1 is random, so only memorization could predict it."""
    generator = np.random.default_rng(0)
    settings = TextSettings(epochs=20)
    words = ["table", "river", "seven", "window", "paper", "cloud", "stone", "green", "early", "north", "salt", "rope"]
    music, random_labels = generator.random((2, 400)) < 0.5
    texts = [
        " ".join([*generator.choice(words, 5), *[generator.choice(["violin", "concert"])] * int(m)]) for m in music
    ]
    labels = [np.flatnonzero(video_labels).tolist() for video_labels in zip(music, random_labels, strict=True)]
    halves = np.arange(400) % 2
    features = textcnn.load(settings, textcnn.fit_both_halves(settings, texts, labels, halves, 2, 0))(texts, halves)
    learned, leaked = (
        cross_val_score(RidgeClassifier(), features, y, scoring="roc_auc").mean() for y in (music, random_labels)
    )
    assert learned > 0.95 and leaked < 0.6
