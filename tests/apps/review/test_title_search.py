import numpy as np
import polars as pl
import pytest

from pipeline.apps.review.title_search import TitleSearcher


def create_searcher(ids, titles=None, urls=None, aliases=None):
    columns = {"id": ids, "title": titles or [None] * len(ids), "url": urls or [None] * len(ids)}
    videos = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
    return TitleSearcher(videos.with_columns(place=pl.int_range(pl.len())), aliases)


@pytest.mark.parametrize("seed", range(3))
def test_word_search_matches_a_linear_scan_at_any_limit(seed, monkeypatch):
    monkeypatch.setattr("pipeline.apps.review.title_search._BATCH_BLOCKS", 2)
    generator = np.random.default_rng(seed)
    vocabulary = ["Cat", "CATALOG", "dog", "ÉTÉ", "c++", "(live)", "猫", "a", *(f"rare{n}x" for n in range(200))]
    probabilities = np.r_[np.full(8, 0.1), np.full(200, 0.001)]
    titles = [
        " ".join(generator.choice(vocabulary, generator.integers(5), p=probabilities)) or None for _ in range(700)
    ]
    ids = [f"Video-{n}-" for n in range(700)]
    searcher = create_searcher(ids, titles)
    for _ in range(40):
        words = [word.swapcase() for word in generator.choice(vocabulary, generator.integers(1, 4), p=probabilities)]
        words += ["eo-1"] * int(generator.integers(2))
        texts = (f"{video_id} {title or ''}".lower() for video_id, title in zip(ids, titles, strict=True))
        expected = [index for index, text in enumerate(texts) if all(word.lower() in text for word in words)]
        limit = int(generator.integers(1, 200))
        matches = searcher.find_videos(" ".join(words), limit)
        assert matches.row_ids.to_list() == expected[:limit]
        assert matches.is_complete == (len(expected) <= limit)


def test_a_file_name_a_path_or_a_url_finds_its_video():
    ids = ["a/clip008", "b/clip008", "clip0081", "My trip [dQw4w9WgXcQ]", "abcdefghijk_000017_000027", "Cafe\u0301"]
    ids += ["https://example.test/files/sea%20side.webm", "a17", "x9Qa"]
    urls = [None] * 7 + ["https://example.test/watch?id=17", None]
    titles = ["AC/DC live", *[None] * 8]
    searcher = create_searcher(ids, titles, urls, pl.DataFrame({"id": ["x9Qa"], "youtube_id": ["ZZZZZZZZZZZ"]}))
    expected_indices = {
        "clip008.mp4": [0, 1],
        "CLIP008.MP4": [0, 1],
        "/data/videos/b/clip008.mp4": [1],
        '"C:\\videos\\a\\clip008.mp4"': [0],
        "s3://bucket/videos/b/clip008.mkv": [1],
        "file:///videos/My%20trip%20%5BdQw4w9WgXcQ%5D.mp4": [3],
        "https://www.youtube.com/watch?list=x&v=dQw4w9WgXcQ&t=3": [3],
        "https://youtu.be/abcdefghijk?t=17": [4],
        "Caf\u00e9.mp4": [5],
        "https://user:secret@example.test/files/sea%20side.webm": [6],
        "sea side.webm": [6],
        "https://example.test/watch?id=17": [7],
        "https://example.test/watch?id=18": [],
        "https://www.youtube.com/watch?v=ZZZZZZZZZZZ": [8],
        "clip00.mp4": [],
        "https://[": [],
        ".mp4": [],
    }
    for text, expected in expected_indices.items():
        matches = searcher.find_videos(text, 100)
        assert (matches.row_ids.to_list(), matches.is_reference) == (expected, True), text
    matches = searcher.find_videos("ac/dc", 100)
    assert (matches.row_ids.to_list(), matches.is_reference) == ([0], False)
