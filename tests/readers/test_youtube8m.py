"""The TFRecord reader against the `tfrecord` package's, and `fetch` against a local server."""

import functools
import hashlib
import http.server
import json
import threading

import numpy as np
import pytest
from tfrecord.reader import tfrecord_loader
from tfrecord.writer import TFRecordWriter

import pipeline
from pipeline.readers.features import youtube8m
from pipeline.readers.features.feature_source import allocate_features
from tests.support.projects import ANIMALS, ROOT, generate_items, run_webly


def read_features(path, offsets, feature_dims):
    youtube8m.read_features(
        path, offsets, features := allocate_features(len(offsets), feature_dims), np.arange(len(offsets))
    )
    return features


def write_records(path, rows, key="id"):
    writer = TFRecordWriter(str(path))
    for name, labels, rgb, audio in rows:
        means = {"mean_rgb": (list(rgb), "float"), "mean_audio": (list(audio), "float")}
        writer.write({key: (name.encode(), "byte"), "labels": (labels, "int")} | means)
    writer.close()
    return str(path)


@pytest.mark.parametrize("key", ["id", "video_id"])
def test_video_level_records(tmp_path, key):
    generator = np.random.default_rng(0)
    rgb = generator.standard_normal((20, 1024), np.float32)
    audio = generator.standard_normal((20, 128), np.float32)
    labels = [generator.integers(4716, size=1 + n % 4).tolist() for n in range(20)]
    path = write_records(tmp_path / "a.tfrecord", zip(map(str, range(20)), labels, rgb, audio, strict=True), key)
    scan = youtube8m.scan_file(path)
    features = read_features(path, np.array([3, 19]), {"rgb": 1024, "audio": 128})
    assert (scan.ids.to_list(), scan.ground_truth.to_list()) == (list(map(str, range(20))), labels)
    assert (features["rgb"] == rgb[[3, 19]]).all() and (features["audio"] == audio[[3, 19]]).all()


def test_frames_are_dequantized_and_keep_their_seconds(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(7, 16), dtype=np.uint8)
    writer = TFRecordWriter(str(tmp_path / "f"))
    sequences = {"rgb": ([frame.tobytes() for frame in frames], "byte"), "audio": ([bytes(4)] * 7, "byte")}
    writer.write({"id": (b"a", "byte"), "labels": ([1], "int")}, sequences)
    writer.close()
    features = read_features(str(tmp_path / "f"), np.array([0]), {"rgb": 16, "audio": 4})
    np.testing.assert_allclose(features["rgb"][0], (frames * (4 / 255) + 4 / 512 - 2).mean(0), atol=1e-5)
    assert not features["audio"].any()
    [(name, seconds)] = (
        youtube8m.YouTube8MSource("").read_samples(str(tmp_path / "f"), np.array([0]), {"rgb": 16, "audio": 4}).items()
    )
    assert name == "rgb" and seconds.times.tolist() == [[index, index + 1] for index in range(7)]
    np.testing.assert_allclose(seconds.vectors, frames * (4 / 255) + 4 / 512 - 2, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_any_flipped_bit_or_truncation_is_detected(tmp_path, seed):
    path = tmp_path / "a.tfrecord"
    generator = np.random.default_rng(seed)
    write_records(path, [(name, [1], [1.0] * 4, [2.0] * 2) for name in "abc"])
    content = bytearray(path.read_bytes())
    content[generator.integers(len(content))] ^= 1 << generator.integers(8)
    path.write_bytes(content if seed % 4 else path.read_bytes()[: -1 - seed])
    with pytest.raises(pipeline.InputError, match="Download it again"):
        youtube8m.scan_file(str(path))


@pytest.mark.parametrize(("name", "key"), [("2017/validatea0", "video_id"), ("2018/validate2L", "id")])
def test_real_records(shared, name, key):
    path = str(shared / f"data/yt8m/{name}.tfrecord")
    records = [dict(record) for record in tfrecord_loader(path, None)]
    scan = youtube8m.scan_file(path)
    assert scan.ids.to_list() == [bytes(record[key]).decode() for record in records]
    assert scan.ground_truth.to_list() == [record["labels"].tolist() for record in records]
    assert (
        read_features(path, np.arange(len(records)), {"rgb": 1024})["rgb"] == [r["mean_rgb"] for r in records]
    ).all()


@pytest.fixture
def denied_paths():
    """Prefixes of the paths for which the mirror answers 403."""
    return []


@pytest.fixture
def mirror(tmp_path, denied_paths):
    """Serve the official layout, with names that differ only in case. Every tenth video has no YouTube id."""
    root = tmp_path / "mirror"
    table = generate_items(240)
    rows = [(f"{n:04d}", [n % 4], row["look"], row["sound"]) for n, row in enumerate(table.iter_rows(named=True))]
    (root / "2/download_plans").mkdir(parents=True)
    for split, parts in {"train": {"aB": rows[:90], "Ab": rows[90:180]}, "validate": {"00": rows[180:]}}.items():
        (directory := root / "2/video" / split).mkdir(parents=True)
        for code, shard_rows in parts.items():
            write_records(directory / f"{split}{code}.tfrecord", shard_rows)
        plan = {"files": {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in directory.iterdir()}}
        (root / f"2/download_plans/video_{split}.json").write_text(json.dumps(plan))
    for name, *_ in (row for n, row in enumerate(rows) if n % 10):
        (root / "2/j/i" / name[:2]).mkdir(parents=True, exist_ok=True)
        (root / "2/j/i" / name[:2] / f"{name}.js").write_text(f'i("{name}","youtube{name}");')

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            return self.send_error(403) if self.path.startswith(tuple(denied_paths)) else super().do_GET()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=root))
    server.socket.listen(128)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}", root, table["title"]
    server.shutdown()


def test_from_fetch_to_a_model(mirror, tmp_path):
    (address, root, titles) = mirror
    directory = tmp_path / "yt8m"
    shard = root / "2/video/validate/validate00.tfrecord"
    content = shard.read_bytes()
    shard.write_bytes(content[:-5])
    failed = run_webly("fetch", "youtube8m", directory, "--mirror", address)
    assert failed.returncode == 1 and "checksum is wrong" in failed.stderr
    shard.write_bytes(content)
    result = pipeline.fetch("youtube8m", directory, mirror=address)
    assert (result["files"], result["downloaded"], result["videos"], result["urls"]) == (3, 1, 240, 216)

    (directory / "info").mkdir()  # as yt-dlp fills it from the list
    for url in (directory / "urls.txt").read_text().split():
        (directory / "info" / f"{url[-11:]}.info.json").write_text(
            json.dumps({"id": url[-11:], "title": titles[int(url[-4:])]})
        )
    (directory / "vocabulary.csv").write_text("Index,Name\n" + "".join(f"{n},{a}\n" for n, a in enumerate(ANIMALS)))
    job = directory / "job.yaml"
    job.write_text((ROOT / "jobs/youtube8m.yaml").read_text().replace("s3://YOUR-BUCKET/yt8m/", ""))
    assert pipeline.run(job, "features.text=false", "train.hidden=16")["metrics"]["map"] > 0.9


def test_shares_divide_the_files(mirror, tmp_path):
    options = {"mirror": mirror[0], "lookup": False}
    assert (
        sum(pipeline.fetch("youtube8m", tmp_path / str(x), share=f"{x}/3", **options)["videos"] for x in (1, 2, 3))
        == 240
    )


def test_a_denied_lookup_is_repeated_and_a_missing_one_is_not(mirror, denied_paths, tmp_path):
    def fetch_validation():
        return pipeline.fetch("youtube8m", tmp_path / "yt8m", splits=["validate"], mirror=mirror[0])

    denied_paths[:] = ["/2/download_plans"]
    with pytest.raises(pipeline.WeblyError, match="HTTP 403"):
        fetch_validation()
    denied_paths[:] = ["/2/j/i"]
    with pytest.raises(pipeline.WeblyError, match="All 60 lookups.*HTTP 403"):
        fetch_validation()
    denied_paths[:] = ["/2/j/i/01/018"]
    assert fetch_validation()["urls"] == 45
    denied_paths.clear()
    (mirror[1] / "2/j/i/02/0200.js").write_text('i("0200","youtube0200");')
    assert fetch_validation()["urls"] == 54

    [table] = (tmp_path / "yt8m/ids").iterdir()  # as release 0.3 wrote it after a 403
    table.write_text("id,youtube_id\n" + "".join(f"{number:04d},\n" for number in range(180, 240)))
    assert fetch_validation()["urls"] == 55
