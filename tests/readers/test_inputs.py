"""Input files in the formats and encodings that common tools write."""

import csv
import gzip
import json
import random

import numpy as np
import polars as pl
import pytest

from pipeline import InputError
from pipeline.models.normalizer import Scaling
from pipeline.readers import ids
from pipeline.readers.annotations.pairs import read_fcvid_ground_truth, read_judgments, read_labels
from pipeline.readers.concepts import read_concepts
from pipeline.readers.features import feature_table
from pipeline.readers.features.feature_source import allocate_features
from pipeline.readers.sidecars.reader import read_sidecars
from pipeline.readers.tables import table_io
from pipeline.readers.videos.discovery import list_videos

ROWS = [("007", "Two\nlines, quoted"), ("NA", "Café"), ("1e5", "x"), ("-abc", "y")]
CLEAN = 'id,title\n007,"Two\nlines, quoted"\nNA,Café\n1e5,x\n-abc,y\n'
FILE_VARIANTS = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").replace("Two\r", "Two").encode(),
    "semicolons": CLEAN.replace(",", ";").replace("lines;", "lines,").encode(),
    "tabs": CLEAN.replace(",", "\t").replace("lines\t", "lines,").encode(),
    "header case": CLEAN.replace("id,title", " Video ID , TITLE").encode(),
    "blank rows": CLEAN.replace("NA,", "\n,\nNA,").encode() + b"\n\n",
    "title above": b"My videos\n\n" + CLEAN.encode(),
}


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="table.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write_file


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_a_table_reads_the_same_however_it_was_saved(write_file, variant):
    assert table_io.read_table(write_file(FILE_VARIANTS[variant]), ["id"], ["title"]).rows() == ROWS


def test_json_lines_and_parquet_read_the_same(write_file, tmp_path):
    lines = write_file("".join(json.dumps({"id": name, "title": title}) + "\n" for name, title in ROWS), "t.jsonl")
    pl.DataFrame(ROWS, ["ID", "Title"], orient="row").write_parquet(tmp_path / "t.parquet")
    for location in (lines, str(tmp_path / "t.parquet")):
        assert table_io.read_table(location, ["id"], ["title"]).rows() == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"name,title\na,b\n", "needs a header with id"),
        (b"id,title\na,b,c\n", "line 2: 3 cells"),
        (b'id,title\na,b\nc,"open\nd,e\n', "line 3: a quotation mark"),
        ("id,title\na,Café\n".encode("cp1252"), "not UTF-8"),
        (b"PK\x03\x04....", "spreadsheet"),
        (b"id,title,Title\na,b,c\n", "two columns"),
    ],
)
def test_a_malformed_table_is_refused_with_its_cause(write_file, content, message):
    with pytest.raises(InputError, match=message):
        table_io.read_table(write_file(content), ["id"], ["title"])


@pytest.mark.parametrize("seed", range(5))
def test_written_text_cannot_run_in_a_spreadsheet_and_reads_back_unchanged(tmp_path, seed):
    generator = random.Random(seed)
    path = tmp_path / "out.csv"
    texts = ["".join(generator.choices("=+-@'\"a1(,;\n ", k=generator.randint(1, 5))) + "z" for _ in range(300)]
    frame = pl.DataFrame({"id": [f"v{index}" for index in range(300)], "title": [text.strip() for text in texts]})
    table_io.write_table(str(path), [frame])
    with path.open(newline="") as file:
        cells = [row[1] for row in csv.reader(file)]
    assert not [cell for cell in cells if cell[0] in "=@" or (cell[0] in "+-" and "(" in cell)]
    assert table_io.read_table(str(path), ["id", "title"]).equals(frame)


def test_concepts_as_a_list_a_table_and_a_vocabulary(write_file):
    concepts = read_concepts(write_file("\ufeff# pets\r\nCat\r\n\r\n cat \r\nSalt, pepper\r\nC#\r\n", "c.txt"))
    assert [concept.name for concept in concepts] == ["Cat", "Salt, pepper", "C#"]
    [cat] = read_concepts(write_file("Concept;Synonyms;Exclude\ncat;kitten|kitty;cat 5 cable\n"))
    assert (cat.synonyms, cat.exclude) == (("kitten", "kitty"), ("cat 5 cable",))
    vocabulary = read_concepts(write_file("Index,Name\n5,Game\n2,\n9,Game\n0,Car\n"))
    assert [(concept.name, concept.indices) for concept in vocabulary] == [("Game", (5, 9)), ("Car", (0,))]


def test_too_many_concepts_are_refused(write_file):
    with pytest.raises(InputError, match="limits"):
        read_concepts(write_file("".join(f"c{index}\n" for index in range(50_001)), "c.txt"))


def test_confidences_and_ranks(write_file):
    [labels] = read_labels(write_file("id;concept;confidence\na;x;0,5\nb;x;25%\nc;x;0\nd;x;\n"))
    assert labels.select("id", "value").rows() == [("a", 0.5), ("b", 0.25), ("d", 1.0)]
    [ranked] = read_labels(write_file("id,concept,rank\na,x,2\nb,x,14\n"))
    assert ranked["value"].to_list() == [0.5, 0.25]
    with pytest.raises(InputError, match="ambiguous"):
        list(read_labels(write_file("id;concept;confidence\na;x;1,234\n")))


def test_ids_match_with_an_extension_in_brackets_or_without_directories():
    known_ids = pl.Series(["007", "7", "a/My cat [dQw4w9WgXcQ]", "a/same", "b/same", "caf\u00e9"])
    queried_ids = pl.Series(["7", "007.MP4", "dQw4w9WgXcQ", "same", "b\\same.mp4", "cafe\u0301", "other"])
    assert ids.resolve_ids(queried_ids, known_ids).to_list() == [1, 0, 2, None, 4, 5, None]


def test_partial_downloads_are_not_videos(write_file, tmp_path):
    names = ["A [x].mp4", "A [x].info.json", "A [x].f137.mp4", "B.mp4.part", "list.info.json", ".hid.mp4", "d/é C.MKV"]
    for name in names:
        write_file("x", name)
    listing = list_videos(str(tmp_path))
    assert (list(listing.videos), list(listing.sidecars)) == (["A [x]", "d/é C"], ["A [x]"])
    write_file("longer", "A [x].webm")
    assert list(list_videos(str(tmp_path)).videos) == ["A [x]", "d/é C", "A [x].mp4"]
    assert list(list_videos(str(tmp_path / "**" / "*.MKV")).videos) == ["d/é C"]


def test_sidecars_of_yt_dlp_and_video2dataset(write_file):
    def read_sidecar(content, name):
        return read_sidecars([write_file(content, name)])

    yt_dlp_columns, _ = read_sidecar(json.dumps({"title": "T", "tags": ["a", "b"], "channel_id": "c"}), "a.info.json")
    assert (yt_dlp_columns["title"], yt_dlp_columns["tags"], yt_dlp_columns["uploader"]) == ("T", "a|b", "c")
    video2dataset_columns, _ = read_sidecar(
        json.dumps({"caption": "C", "yt_meta_dict": {"info": {"title": "T"}}}), "b.json"
    )
    assert (video2dataset_columns["title"], video2dataset_columns["description"]) == ("T", "C")
    assert read_sidecar('{"_type": "playlist", "title": "P"}', "p.info.json") == ({}, {})
    assert read_sidecar("<html>", "c.info.json") == (
        {},
        {write_file("<html>", "c.info.json"): "invalid JSON at line 1"},
    )


def test_fcvid_split_and_label_files(write_file):
    split = write_file("a.flv train\nb.flv\ttest\n", "s.txt")
    concepts = read_concepts(write_file("x\ny\nz\n", "c.txt"))
    ground_truth = read_fcvid_ground_truth(split, write_file("1 0 1\n0 1 0\n", "l.txt"), concepts)
    assert sorted(ground_truth.select("id", "concept").rows()) == [("a.flv", "x"), ("a.flv", "z"), ("b.flv", "y")]
    with pytest.raises(InputError, match="row 1 is not 3 numbers"):
        read_fcvid_ground_truth(split, write_file("1 0\n0 1\n", "l.txt"), concepts)


def read_verdicts(location, **options):
    return pl.concat(read_judgments(location, **options)).select("concept", "value").rows()


@pytest.mark.parametrize(
    ("header", "true_cell", "false_cell"),
    [
        ("concept,verdict", "right", "wrong"),
        ("concept,relevant", "1", "0"),
        ("concept,label", "1.0", "0.0"),
        ("concept,label", "1.000e+00", "0.000e+00"),
        ("concept,label", "+1", "-1"),
        ("class,label", "1", "0"),
        ("label,Is Correct", "TRUE", "FALSE"),
        ("concept,value", "yes", "no"),
        ("concept,present", "Y", "N"),
        ("concept,relevance", "2", "not_relevant"),
    ],
)
def test_a_row_annotated_false_is_not_true(write_file, header, true_cell, false_cell):
    location = write_file(f"id,{header}\nv1,cherry,{true_cell}\nv1,lime,{false_cell}\n")
    assert pl.concat(read_labels(location))["concept"].to_list() == ["cherry"]
    assert read_verdicts(location) == read_verdicts(location, required=True) == [("cherry", 1), ("lime", 0)]


def test_verdicts_as_booleans_and_as_a_confidence(write_file, tmp_path):
    frame = pl.DataFrame({"id": "v1", "concept": ["cherry", "lime"], "correct": [True, False], "box": [{"x": 1}] * 2})
    frame.write_parquet(tmp_path / "t.parquet")
    scored = write_file("id,concept,score\nv1,cherry,1\nv1,lime,0\n")
    for location in (str(tmp_path / "t.parquet"), write_file(frame.write_json(), "t.json"), scored):
        assert read_verdicts(location) == [("cherry", 1), ("lime", 0)]


@pytest.mark.parametrize(
    "content",
    [
        "id,label\nv1,cherry\nv1,lime\n",
        ",id,concept,source\n0,v1,cherry,web\n1,v1,lime,web\n",
        "id,concept,label\nv1,cherry,Cherry fruit\nv1,lime,Lime fruit\n",
        "id,concept,verdict,hard\nv1,cherry,right,0\nv1,lime,right,1\n",
    ],
)
def test_other_columns_are_no_verdict(write_file, content):
    assert read_verdicts(write_file(content)) == [("cherry", 1), ("lime", 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,concept,flagged\nv1,cherry,no\nv1,lime,yes\n", "column 'flagged' holds only"),
        ("id,concept,label\nv1,cherry,0\nv1,lime,7\n", "label must be right, wrong or unjudged .* not '7'"),
        ("id,concept,label,correct\nv1,cherry,1,0\n", "each of 'label', 'correct'"),
    ],
)
def test_an_ambiguous_verdict_is_refused(write_file, content, message):
    for read in (read_labels, read_judgments):
        with pytest.raises(InputError, match=message):
            list(read(write_file(content)))


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("cat\ndog\nclass\nlime\n", ["cat", "dog", "class", "lime"]),
        ("cat,\nname,\nlime,\n", ["cat", "name", "lime"]),
        ("hot dog\nlabel\nlime\n", ["hot dog", "label", "lime"]),
        ("cat\ndog\n\nconcept\nlime\n", ["cat", "dog", "concept", "lime"]),
        ("class\ncat\n", ["cat"]),
        ("```csv\nconcept,synonyms\ncat,kitten\n```\n", ["cat"]),
        ("```\ncat\ndog\n```\n", ["cat", "dog"]),
        ("hot dog\n\ncat\nlime\n", ["hot dog", "cat", "lime"]),
        ("# Pets of 2026\n\ncat\ndog\n", ["cat", "dog"]),
        ("sep=,\nconcept\ncat\n", ["cat"]),
        ("My concepts\nconcept\ncat\n", ["cat"]),
        ("My list\n\nclass\ncat\n", ["cat"]),
        ("Pets\nconcept,synonyms\ncat,kitten\n", ["cat"]),
        ("Our pets\nname,notes\ncat,soft\n", ["cat"]),
    ],
)
def test_a_concept_list_loses_only_its_title_and_header(write_file, content, names):
    assert [concept.name for concept in read_concepts(write_file(content))] == names


@pytest.mark.parametrize("title", ["My concepts", "Pets:", "Exported 2026-03-01"])
def test_what_may_be_a_title_above_a_plain_list_is_refused(write_file, title):
    with pytest.raises(InputError, match=f"is '{title}' a title"):
        read_concepts(write_file(f"{title}\n\ncat\ndog\n"))


def test_columns_of_concepts_without_a_header_are_refused(write_file):
    with pytest.raises(InputError, match="needs a header"):
        read_concepts(write_file("cat,kitten\ndog,puppy\nclass,lesson\nlime,\n"))


@pytest.mark.parametrize("extra_column", ["", "\tmore"])
@pytest.mark.parametrize(
    "titles",
    [['"Cherry" pie'], ['"Cherry"', "x"], ['"Best pie', "lime soda", 'my TV 55"', "x"], ['"Open', "x"], ['"a', 'b"']],
)
def test_quotes_in_a_plain_tsv_are_text(write_file, titles, extra_column):
    content = f"id\ttitle{extra_column}\n" + "".join(
        f"v{index}\t{title}{extra_column}\n" for index, title in enumerate(titles)
    )
    assert table_io.read_table(write_file(content, "t.tsv"), ["id", "title"])["title"].to_list() == titles


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("title", ['"Cherry" pie', "two\nlines", "a\ttab", 'a "b"\nv9\tc'])
def test_a_tsv_that_was_quoted_properly_reads_back(tmp_path, title, quoting):
    rows = [("v1", title), ("v2", "x")]
    with open(tmp_path / "t.tsv", "w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=quoting).writerows([("id", "title"), *rows])
    assert table_io.read_table(str(tmp_path / "t.tsv"), ["id", "title"]).rows() == rows


def test_gzipped_tables_and_json_arrays(write_file, tmp_path):
    records = [{"id": name, "title": title} for name, title in ROWS]
    contents = {
        "t.csv.gz": gzip.compress(FILE_VARIANTS["byte-order mark"]),
        "t.tsv.gz": gzip.compress(FILE_VARIANTS["tabs"]),
        "t.jsonl.gz": gzip.compress("\n".join(map(json.dumps, records)).encode()),
        "t.json": json.dumps(records, indent=1),
    }
    for name, content in contents.items():
        assert table_io.read_table(write_file(content, name), ["id", "title"]).rows() == ROWS
    table_io.write_table(str(tmp_path / "out.csv.gz"), pl.DataFrame(records).iter_slices(2))
    assert table_io.read_table(str(tmp_path / "out.csv.gz"), ["id", "title"]).rows() == ROWS
    with pytest.raises(InputError, match="truncated"):
        table_io.read_table(write_file(contents["t.csv.gz"][:-12], "t.csv.gz"), ["id"])


def test_lists_of_integers_are_modalities_or_get_a_note(tmp_path):
    location = str(tmp_path / "t.parquet")
    columns = {"codes": [[1, 255], None, [3, 4]], "seen": [[1], [2, 3], []], "labels": [[0, 1]] * 3}
    pl.DataFrame({"id": list("abc")} | columns).write_parquet(location)
    scan = feature_table.scan_file(location)
    assert set(scan.feature_dims) == {("codes", 0), ("codes", 2)}
    assert [note.split("'")[1] for note in scan.notes] == ["seen", "labels"]
    features = allocate_features(3, {"codes": 2})
    feature_table.read_features(location, np.arange(3), features, np.arange(3))
    assert features["codes"].tolist() == [[1, 255], [0, 0], [3, 4]]


@pytest.mark.parametrize("size", [1e3, -1e15, 1e18])
@pytest.mark.parametrize("choice", [(1.0, False), (1.0, True)])
def test_a_huge_row_does_not_change_how_the_others_are_scaled(size, choice):
    ordinary = np.random.default_rng(0).exponential(size=(300, 16)).astype(np.float32)
    with_outlier = np.vstack([ordinary, np.full((1, 16), size, np.float32)])
    clean = Scaling.fit(ordinary, *choice)
    scaled = Scaling.fit(with_outlier, *choice)(with_outlier)
    assert clean.mean == pytest.approx(ordinary.mean(axis=0), rel=1e-5)
    assert np.array_equal(scaled[:300], clean(ordinary))
    assert np.isfinite(scaled).all()


def test_links_are_followed_and_each_directory_is_listed_once(write_file, tmp_path):
    for name in ("root/own.mp4", "root/real/a.mp4", "root/.store/b.mp4", "elsewhere/c.mp4", "stranger.mp4"):
        write_file("x", name)
    links = {"real/up": "..", "alias": "real", "shown": ".store", "more": "../elsewhere", "out": ".."}
    for name, target in (links | {"gone.mp4": "nowhere.mp4", "self.mp4": "self.mp4"}).items():
        (tmp_path / "root" / name).symlink_to(target)
    for location in (tmp_path / "root", tmp_path / "root/**/*.mp4"):
        listing = list_videos(str(location))
        assert list(listing.videos) == ["more/c", "own", "real/a", "shown/b"]
        assert listing.notes == ["Skipped links that lead nowhere: 'gone.mp4', 'self.mp4'."]


def test_names_that_look_like_partial_downloads_thumbnails_and_sidecars(write_file, tmp_path):
    videos = ["Ferrari.f40.mp4", "Monaco.f1.mp4", "Monaco.mp4", "old.final2.mp4", "old.mp4", "dance.gif"]
    partial_downloads = [
        "old.fdash-video=2000.mp4",
        "old.fhls-720@60.mp4",
        "old.f1234v.mp4",
        "old.temp.mp4",
        "new.f137.mp4",
    ]
    for name in (*videos, *partial_downloads, "old.mp4.info.json", "old.mp4.gif"):
        write_file("x", name)
    write_file("a larger thumbnail", "old.gif")
    listing = list_videos(str(tmp_path))
    assert [path for path, _ in listing.videos.values()] == videos
    assert listing.sidecars["old"][0] == "old.mp4.info.json"
    assert len(listing.notes) == 1
