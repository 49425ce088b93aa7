import pytest

import pipeline
from pipeline.config.document import read_document
from pipeline.errors import InputError


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("links.txt", "# Two videos\nhttps://videos.invalid/1\nhttps://videos.invalid/2\n"),
        ("links.csv", "title,url\nA cat,https://videos.invalid/1\nA dog,https://videos.invalid/2\n"),
    ],
)
def test_a_list_of_urls_becomes_the_urls_key(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    result = pipeline.init(tmp_path / name, job=tmp_path / "job.yaml")
    assert (result["source"], result["videos"]) == ("urls", 2)
    assert read_document(tmp_path / "job.yaml") == {"urls": str(tmp_path / name), "output": str(tmp_path / "out")}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("https://user:secret@videos.invalid/1.mp4", "^https://videos.invalid/1.mp4 is a single URL"),
        ("www.videos.invalid/watch?v=1", "is a single URL"),
        ("https://huggingface.co/datasets/owner/name/tree/v1/train", "webly init hf://datasets/owner/name@v1/train"),
        ("ftp://videos.invalid/clips", "Unsupported scheme ftp://"),
        ("titles.csv", "is not a video, a tar shard or a list of URLs"),
        ("absent", "it does not exist"),
        ("*.mp4", "no video matches"),
        (".", "Its files are 'titles.csv'"),
    ],
)
def test_an_unusable_argument_is_explained(tmp_path, monkeypatch, argument, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "titles.csv").write_text("id,title\n1,A cat\n")
    with pytest.raises(InputError, match=message):
        pipeline.init(argument)
    assert not (tmp_path / "job.yaml").exists()
