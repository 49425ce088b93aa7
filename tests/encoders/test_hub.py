import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest

from pipeline import InputError
from pipeline.encoders import hub
from pipeline.encoders.encoder import load_encoder
from pipeline.encoders.settings import EncoderSettings, TextSettings

MODEL = TextSettings().embeddings
DISTINCT_TITLES = """
from pipeline.encoders import textcnn
from pipeline.encoders.settings import TextSettings

settings = TextSettings()
encoder = textcnn.TextEncoder(settings, textcnn.load_token_embeddings(settings.embeddings))
print(len(encoder._tokenize_texts(["a dog runs", "a cat sleeps", "the violin sings"]).unique(dim=0)))
"""


@pytest.fixture
def use_partial_cache(tmp_path, monkeypatch):
    """Return a function that switches to a cache with only the named files, and returns their directory."""
    snapshot = hub.download_snapshot(MODEL, None, "config", "weights", "tokenizer")

    def use_cache(*names):
        repository = tmp_path / snapshot.directory.parents[1].name
        directory = repository / "snapshots" / snapshot.commit
        directory.mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(snapshot.commit)
        for name in names:
            shutil.copy(snapshot.directory / name, directory)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        return directory

    return use_cache


def test_from_an_empty_cache_distinct_titles_give_distinct_tokens(tmp_path):
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    environment["HF_HUB_ETAG_TIMEOUT"] = "1500000000"
    command = [sys.executable, "-c", DISTINCT_TITLES]
    process = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.stdout.strip() == "3", process.stderr
    assert "Fetching" not in process.stderr  # a progress bar
    fetched = {path.name for path in tmp_path.glob("hub/*/snapshots/*/*")}
    assert "model.safetensors" in fetched
    assert not fetched & {"README.md", "pytorch_model.bin", "vocab.txt"}


@pytest.mark.parametrize("present", [(), ("model.safetensors",), ("tokenizer.json",), ("tokenizer_config.json",)])
def test_a_partial_cache_is_completed(use_partial_cache, present):
    directory = use_partial_cache("config.json", *present)
    assert hub.load_tokenizer(MODEL, None).tokenize("Violin concert") == ["violin", "concert"]
    assert (directory / "tokenizer_config.json").exists()


def test_a_complete_cache_is_used_without_contacting_the_hub(use_partial_cache, monkeypatch):
    directory = use_partial_cache("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "_download_parts", lambda *_: pytest.fail("asked the hub"))
    for revision in (None, directory.name):
        assert hub.download_snapshot(MODEL, revision, "config", "weights", "tokenizer") == hub.Snapshot(
            directory, directory.name
        )
    assert len(hub.load_tokenizer(MODEL, None)) > 30_000


@pytest.mark.parametrize("present", [(), ("config.json",)])
def test_offline_an_incomplete_cache_names_the_model_to_fetch(use_partial_cache, monkeypatch, present):
    use_partial_cache(*present)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"tokenizer.*hf download {MODEL}"):
        hub.load_tokenizer(MODEL, None)


def test_weights_in_shards_are_complete_only_with_every_shard(use_partial_cache, monkeypatch):
    directory = use_partial_cache("config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (directory / "model.safetensors.index.json").write_text('{"weight_map": {"a": "one", "b": "two"}}')
    (directory / "one").touch()
    with pytest.raises(InputError, match="missing: weights"):
        hub.download_snapshot(MODEL, None, "weights")
    (directory / "two").touch()
    assert hub.download_snapshot(MODEL, None, "weights").directory == directory


def test_a_directory_without_a_vocabulary_is_an_error(use_partial_cache):
    with pytest.raises(InputError, match="no vocabulary"):
        hub.load_tokenizer(str(use_partial_cache("config.json", "tokenizer_config.json")), None)


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "is gated. Request access at .*/owner/model.*HF_TOKEN"),
        (403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Awaiting review"}, "is gated.*Awaiting review"),
        (403, {"X-Error-Message": "Enable gated repositories"}, "access was denied.*Enable gated repositories"),
        (401, {"X-Error-Code": "RepoNotFound"}, "does not exist or is private"),
    ],
)
def test_a_refusal_by_the_hub_names_its_cause(tmp_path, monkeypatch, status, headers, expected):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": "0"}).items():
                self.send_header(name, value)
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(InputError, match=expected):
            load_encoder(EncoderSettings(encoder="owner/model"))
        server.shutdown()
