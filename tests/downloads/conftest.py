import os

import pytest

from tests.support import projects
from tests.support.video_server import VideoServer


@pytest.fixture(autouse=True)
def remove_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def server():
    with VideoServer() as video_server:
        yield video_server


@pytest.fixture
def other_server():
    with VideoServer("127.0.0.2") as video_server:
        yield video_server


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Return the content of 36 videos, whose colors cycle through `projects.COLORS`."""
    path = tmp_path_factory.mktemp("clips") / "clip.mp4"
    contents = []
    for number in range(36):
        projects.write_clip(path, number % 3, number)
        contents.append(path.read_bytes())
    return contents
