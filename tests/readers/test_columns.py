"""Which column of a table is used for which field, through the commands."""

import json

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline import InputError
from pipeline.config.loading import load_job
from pipeline.data.catalog.catalog import CATALOG_SETTINGS
from pipeline.readers import ids
from pipeline.readers.annotations.annotation_editing import AnnotationEditor
from pipeline.readers.annotations.pairs import read_judgments
from pipeline.readers.concept_editing import ConceptChange, edit_concept_file
from pipeline.readers.concepts import Concept, read_concepts
from pipeline.readers.metadata import read_metadata
from pipeline.readers.tables.table_spec import TableSpec
from tests.support.projects import get_computed_counts


@pytest.fixture
def create_job(tmp_path, monkeypatch):
    """Return a function that writes `tables` by job key, and empty video files, and returns the job."""
    monkeypatch.chdir(tmp_path)

    def write_job(video_paths=(), settings=None, **tables):
        job = {"concepts": ["rowing", "baking"], "output": "out"}
        for path in video_paths:
            (tmp_path / "videos" / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "videos" / path).write_text(path)
            job["videos"] = "videos"
        for setting, content in tables.items():
            job[setting] = f"{setting}.jsonl" if content.startswith("{") else f"{setting}.csv"
            (tmp_path / job[setting]).write_text(content)
        return job | (settings or {})

    return write_job


def run_labels(job):
    """Return the job's labels as (id, concept) pairs, and its notes as one string."""
    notes = pipeline.run(job, until="labels", quiet=True)["notes"]
    labels = pl.DataFrame(pipeline.export(job, "labels"))
    return sorted(labels.select("id", "concept").rows()), "\n".join(notes)


def read_split(job):
    pipeline.run(job, until="catalog", quiet=True)
    return pl.read_parquet(f"{job['output']}/catalog/*.parquet").filter("live").sort("id")["test"].to_numpy()


@pytest.mark.parametrize(
    "metadata",
    [
        "VideoId,videoTitle\na,Rowing home\nb,Baking bread\n",
        "clip-name;CLIP TITLE\na;Rowing home\nb;Baking bread\n",
        "ytid,sentence\na,Rowing home\nb,Baking bread\n",
        "id,Beschreibung,views\na,Rowing home,3\nb,Baking bread,4\n",
        "id,title,caption\na,Day one,Rowing home\nb,Day two,Baking bread\n",
        "id,caption,snippet.title\na,false,Rowing home\nb,true,Baking bread\n",
        "id,tag_1,tag_2\na,lake,rowing\nb,baking,\n",
        "id,caption\na,on a lake\nb,baking\na,two men rowing\na,on a lake\n",
        "id,description\na,Lake.\\nRowing\nb,At https://example.org/x\\r\\nbaking\n",
        '{"id": "a", "snippet": {"title": "Rowing"}}\n{"id": "b", "hashtags": ["baking"]}\n',
    ],
)
def test_text_is_found_by_name_or_by_content(create_job, metadata):
    assert run_labels(create_job(metadata=metadata))[0] == [("a", "rowing"), ("b", "baking")]


def test_categories_and_class_columns_are_not_text(create_job):
    metadata = (
        "id,tags,categoryName,class\na,People & Blogs|lake,People & Blogs,two people\nb,people,Pets & Animals,x y\n"
    )
    assert run_labels(create_job(metadata=metadata, settings={"concepts": ["people"]}))[0] == [("b", "people")]
    with pytest.raises(InputError, match="No video has a title.*ignored 'category'"):
        run_labels(create_job(metadata="id,category\na,People & Blogs\nb,Pets & Animals\n"))


def test_several_unknown_text_columns_are_named(create_job):
    job = create_job(metadata="id,kurz,lang_text\na,Rowing home,On the lake\nb,Baking bread,In the oven\n")
    with pytest.raises(InputError, match=r"could change the result: 'kurz' \(title\), 'lang_text'"):
        run_labels(job)
    assert run_labels(job | {"columns": {"title": "kurz"}})[0] == [("a", "rowing"), ("b", "baking")]


def test_every_table_reports_its_columns_on_a_cached_run_too(create_job):
    job = create_job(
        metadata="videoID,title,views\na,Rowing,3\n",
        concepts="name,aliases,colour\nrowing,sculling,red\n",
        splits="id,subset\na,train\n",
        labels="file,class,source\na.mp4,rowing,web\n",
        truth="id,label,startFrame,endFrame\na,rowing,3,9\n",
        reviewed="id,concept,isCorrect,who\na,rowing,yes,me\n",
    )
    first, second = (pipeline.run(job, until="labels", quiet=True) for _ in range(2))
    assert not get_computed_counts(second)
    assert first["notes"] == second["notes"] == pipeline.status(job)["notes"]
    assert {
        "metadata.csv: used the columns 'videoID' as id, 'title'; ignored 'views'.",
        "concepts.csv: used the columns 'name' as concept, 'aliases' as synonyms; ignored 'colour'.",
        "splits.csv: used the columns 'id', 'subset' as split.",
        "labels.csv: used the columns 'file' as id, 'class' as concept; ignored 'source'.",
        "reviewed.csv: used the columns 'id', 'concept', 'isCorrect' as verdict; ignored 'who'.",
    } <= set(second["notes"])
    assert any("could change the result: 'startFrame' (start), 'endFrame' (end)" in note for note in second["notes"])


def test_columns_maps_every_table_and_invalidates_cached_results(create_job):
    job = create_job(
        metadata="k,p,q\na,rowing,baking\nb,baking,rowing\n",
        concepts="w,v\nrowing,sculling\nbaking,\n",
        settings={"columns": {"id": "k", "title": "p", "concepts": {"concept": "w", "synonyms": "v"}}},
    )
    assert run_labels(job)[0] == [("a", "rowing"), ("b", "baking")]
    job["columns"]["title"] = "q"
    assert run_labels(job)[0] == [("a", "baking"), ("b", "rowing")]
    job |= {"labels": create_job(labels="k,x,y,z\na,rowing,baking,1\nb,rowing,baking,0\n")["labels"]}
    job["columns"]["labels"] = {"concept": "x", "verdict": "z"}
    assert run_labels(job)[0] == [("a", "rowing")]
    job["columns"]["labels"] = {"concept": "y", "verdict": False}
    assert run_labels(job)[0] == [("a", "baking"), ("b", "baking")]


def test_columns_maps_a_feature_table(create_job):
    table = {"p": ["a", "b"], "q": ["c", "d"], "about": ["rowing", "baking"], "look": [[1.0, 0.0], [0.0, 1.0]]}
    pl.DataFrame(table).write_parquet("items.parquet")
    job = create_job(settings={"table": "items.parquet", "columns": {"id": "p", "title": "about"}})
    labels, notes = run_labels(job)
    assert labels == [("a", "rowing"), ("b", "baking")]
    assert "'p' as id, 'about' as title, 'look' as features; ignored 'q'." in notes
    job["columns"]["id"] = "q"
    assert run_labels(job)[0] == [("c", "rowing"), ("d", "baking")]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"title": "headlin"}, "no column 'headlin' in metadata. Did you mean 'headline'"),
        ({"headline": "title"}, r"The field comes first, as in \{title: headline\}"),
        ({"id": ["a", "b"]}, "id takes one header"),
        (["title"], "expected FIELD: HEADER"),
    ],
)
def test_an_invalid_column_map_is_refused(create_job, columns, message):
    with pytest.raises(InputError, match=message):
        run_labels(create_job(metadata="id,headline\na,rowing\n", settings={"columns": columns}))


def test_a_job_without_columns_keeps_its_keys(create_job):
    job = load_job(create_job(metadata="id,title\na,rowing\n"))
    assert job.compute_signature(CATALOG_SETTINGS) == job.compute_signature(set(CATALOG_SETTINGS) - {"columns"})
    assert "columns" not in job.dump_portable()
    assert job.get_column_identity("metadata") == []


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("channelTitle", "Channel {}"),
        ("author_name", "user {}"),
        ("ownerId", "{}"),
        ("Uploaded by", "user{}"),
        ("Kanal", "@name{}"),
        ("source_video", "long{}.mp4"),
        ("cut_from", "long{}.mp4"),
        ("youtubeId", "abcdefgh{:03d}"),
        ("url", "https://example.org/watch?v={}"),
    ],
)
def test_holdout_keeps_an_uploader_or_a_source_video_on_one_side(create_job, header, template):
    rows = "".join(f"v{index:03d},rowing,{template.format(index // 10)}\n" for index in range(200))
    is_test = read_split(create_job(metadata=f"id,title,{header}\n{rows}", settings={"holdout": 0.4})).reshape(20, 10)
    assert set(is_test.sum(axis=1)) == {0, 10}


def test_holdout_keeps_an_uploader_with_most_videos_for_training(create_job):
    rows = "".join(f"v{index:03d},rowing,u{max(index, 59)}\n" for index in range(100))
    is_test = read_split(create_job(metadata=f"id,title,uploader\n{rows}", settings={"holdout": 0.4}))
    assert not is_test[:60].any()
    assert is_test[60:].any()


def test_holdout_joins_uploaders_that_share_a_source_video(create_job):
    rows = "".join(f"v{index:03d},rowing,u{index // 2},s{(index + 1) // 2}-{index // 10}\n" for index in range(200))
    job = create_job(metadata=f"id,title,uploader,parent_id\n{rows}", settings={"holdout": 0.4})
    assert set(read_split(job).reshape(20, 10).sum(axis=1)) == {0, 10}


def test_holdout_takes_the_uploader_from_sidecars_if_the_table_has_none(create_job, tmp_path):
    names = [f"v{index:02d}" for index in range(40)]
    metadata = "id,title\n" + "".join(f"{name},rowing\n" for name in names)
    job = create_job([f"{name}.mp4" for name in names], {"holdout": 0.4}, metadata=metadata)
    for name in names:
        (tmp_path / f"videos/{name}.info.json").write_text(json.dumps({"title": "baking", "channel_id": name[:2]}))
    assert set(read_split(job).reshape(4, 10).sum(axis=1)) <= {0, 10}
    assert {concept for _, concept in run_labels(job)[0]} == {"rowing"}


@pytest.mark.parametrize(
    ("header", "template"),
    [("uploader", "NA"), ("uploader", "[deleted]"), ("uploader", "null"), ("author", "u{}"), ("videoSource", "set51")],
)
def test_a_column_that_groups_nothing_leaves_the_split_unchanged(create_job, header, template):
    rows = [f"v{index:03d},rowing" for index in range(100)]
    expected = read_split(create_job(metadata="\n".join(["id,title", *rows]), settings={"holdout": 0.3}))
    rows = [f"{row},{template.format(index) if index < 40 else ''}" for index, row in enumerate(rows)]
    job = create_job(metadata="\n".join([f"id,title,{header}", *rows]), settings={"holdout": 0.3})
    assert np.array_equal(read_split(job), expected)


def test_an_ignored_column_of_repeated_names_is_named_as_a_possible_uploader(create_job):
    rows = "".join(f"v{index},rowing,{'ann' if index % 2 else 'bob'}\n" for index in range(6))
    assert "could change the result: 'who' (uploader)" in run_labels(create_job(metadata=f"id,title,who\n{rows}"))[1]


def test_a_split_under_another_name_is_used_unless_holdout_is_set(create_job):
    job = create_job(metadata="id,title,part\na,rowing,training\nb,rowing,testing\n")
    assert read_split(job).tolist() == [False, True]
    notes = run_labels(job | {"holdout": 0.1})[1]
    assert "'part' (split)" in notes
    assert "holdout found no uploader" in notes


def test_rows_of_one_video_must_agree_on_the_split(create_job):
    with pytest.raises(InputError, match="Duplicate ids.*different splits: 'a'"):
        run_labels(create_job(metadata="id,caption,split\na,rowing,train\na,a lake,test\n"))


@pytest.mark.parametrize(
    "labels",
    [
        "id,video,label\n1,2.mp4,rowing\n2,1.mp4,baking\n",
        "id,clip_id,label\nx,2,rowing\ny,1,baking\n",
        "Datei,Aktion\n2.mp4,rowing\n1.mp4,baking\n",
        "id,name,label\n2,On a lake,rowing\n1,At home,baking\n",
        "path,label\n/data/videos/2.mp4,rowing\n/data/videos/1.mp4,baking\n/data/others/1.mp4,rowing\n",
    ],
)
def test_the_id_and_the_concept_are_found_by_content(create_job, labels):
    assert run_labels(create_job(["1.mp4", "2.mp4"], labels=labels))[0] == [("1", "baking"), ("2", "rowing")]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("id,video_id,label\n1,2,rowing\n2,1,baking\n", "'id' and 'video_id' disagree"),
        ("1.mp4,rowing\n2.mp4,baking\n", "needs a header"),
    ],
)
def test_an_ambiguous_id_is_refused(create_job, labels, message):
    with pytest.raises(InputError, match=f"labels.csv: .*{message}"):
        run_labels(create_job(["1.mp4", "2.mp4"], labels=labels))


def test_a_path_in_another_directory_is_another_video(create_job):
    labels = "file,label\ntrain/1.mp4,rowing\ntest/1.mp4,baking\ntest/2.mp4,baking\n"
    job = create_job(["train/1.mp4", "train/2.mp4", "test/1.mp4"], {"videos": "videos/train"}, labels=labels)
    pairs, notes = run_labels(job)
    assert pairs == [("1", "rowing")]
    assert "matched no video: 'test/1.mp4', 'test/2.mp4'" in notes
    with pytest.raises(InputError, match="No id in"):
        run_labels(job | create_job(labels="file,label\ntest/1.mp4,baking\n"))
    queried_ids = pl.Series(["a/1.mp4", "b/1.mp4", "a/2.mp4", "x/y/d/3.mp4"])
    assert ids.resolve_ids(queried_ids, pl.Series(["1", "2", "d/3"])).to_list() == [None, None, 1, 2]


@pytest.mark.parametrize(
    "cell", ["rowing|baking", "rowing; baking", '"rowing, baking"', "\"['rowing', 'baking']\"", ["rowing", "baking"]]
)
def test_a_cell_may_list_several_concepts(create_job, cell):
    labels = json.dumps({"id": "a", "labels": cell}) if isinstance(cell, list) else f"id,labels\na,{cell}\n"
    assert run_labels(create_job(["a.mp4"], labels=labels))[0] == [("a", "baking"), ("a", "rowing")]


def test_a_name_with_a_comma_is_not_a_list(create_job):
    labels = 'id,label\na,"salt, pepper"\nb,"salt, lake"\n'
    job = create_job(["a.mp4", "b.mp4"], {"concepts": ["salt", "salt, pepper"]}, labels=labels)
    assert run_labels(job)[0] == [("a", "salt, pepper")]


def test_a_source_video_and_its_times_name_a_clip(create_job):
    clips = ["abcdefghijk_000005_000015", "abcdefghijk_000040_000050", "ABCDEFGHIJK_000000_000010"]
    labels = "label,youtube_id,time_start,time_end\nrowing,abcdefghijk,5,15\nbaking,abcdefghijk,40,50\n"
    pairs, notes = run_labels(
        create_job([f"{clip}.mp4" for clip in clips], labels=labels + "baking,ABCDEFGHIJK,70,80\n")
    )
    assert pairs == [(clips[0], "rowing"), (clips[1], "baking")]
    assert "'time_start' as start" in notes
    assert "matched no video: 'ABCDEFGHIJK_70'" in notes


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("t-start,t-end", "2,5", (2, 5)),
        ("startTime,stopTime", "0:02,0:05", (2, 5)),
        ("onset,offset", "2,5", (2, 5)),
        ("start_ms,end_ms", "2000,5000", (2, 5)),
        ("begin_sec,duration", "2,3", (2, 5)),
        ("start_time,end_time", "2024-05-01,2024-05-02", (None, None)),
        ("start_frame,end_frame", "50,125", (None, None)),
        ("offset,duration", "2,3", (None, None)),
    ],
)
def test_times_are_read_under_other_names(tmp_path, header, cells, expected):
    (tmp_path / "truth.csv").write_text(f"video-id,label,{header}\na,rowing,{cells}\n")
    assert pl.concat(read_judgments(str(tmp_path / "truth.csv"))).select("start", "end").rows() == [expected]


@pytest.mark.parametrize(
    ("content", "column_map"),
    [
        ("k;w;z;von;bis\na;rowing;yes;2;5\n", {"id": ["k"], "verdict": ["z"], "start": ["von"], "end": ["bis"]}),
        ("clipId,class,label,start_ms,duration\na,rowing,1,2000,3\n", {}),
        ("id,video,label,verdict,start,end\n1,a.mp4,rowing,right,2,5\n", {}),
    ],
)
def test_appended_rows_are_read_back(tmp_path, content, column_map):
    path = tmp_path / "reviewed.csv"
    path.write_text(content)
    video_index = ids.VideoIndex(lambda: pl.Series(["a", "b", "1"]))
    rows = [("a", "rowing", -1, 2.0, 5.0), ("b", "baking", 0, None, None)]
    editor = AnnotationEditor(TableSpec(str(path), column_map, ["rowing"]), content.encode())
    for row in rows:
        editor.append_row(row)
    path.write_bytes(editor.to_bytes())
    assert path.read_text().startswith(content)
    assert pl.concat(read_judgments(TableSpec(str(path), column_map, ["rowing"], video_index))).rows()[1:] == rows


def test_one_invalid_time_is_an_error_and_does_not_hide_the_others(tmp_path):
    (tmp_path / "truth.csv").write_text("id,label,t-start,t-end\na,x,1,2\nb,x,about 3,4\nc,x,5,6\n")
    with pytest.raises(InputError, match="truth.csv: start must be seconds .* not 'about 3'"):
        list(read_judgments(str(tmp_path / "truth.csv")))


def test_a_clip_id_takes_precedence_over_a_repeated_video_id(tmp_path):
    (tmp_path / "metadata.csv").write_text("video_id,clip_id\nv,a\nv,b\n")
    rows = pl.concat(read_metadata(str(tmp_path / "metadata.csv")))
    assert rows.select("id", "source_video").rows() == [("a", "v"), ("b", "v")]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1 Rowing\n2 BakingBread\n", ["Rowing", "BakingBread"]),
        ("0,rowing\n1,4 wheeler\n", ["rowing", "4 wheeler"]),
        ("3. rowing\n17. baking\n", ["rowing", "baking"]),
        ("c000 rowing\nc001 baking\n", ["rowing", "baking"]),
        ("rowing\t0\nbaking\t1\n", ["rowing", "baking"]),
        ("- rowing\n- baking\n", ["rowing", "baking"]),
        ("4 wheeler\n8 ball\n", ["4 wheeler", "8 ball"]),
        ("1 on 1\nrowing\nbaking\n", ["1 on 1", "rowing", "baking"]),
        ("Rocky 1\nRocky 2\n", ["Rocky 1", "Rocky 2"]),
    ],
)
def test_a_concept_list_loses_its_indices_and_bullets(tmp_path, content, expected):
    location = str(tmp_path / "concepts.txt")
    (tmp_path / "concepts.txt").write_text(content)
    assert [concept.name for concept in read_concepts(location)] == expected
    change = ConceptChange(read_concepts(location), {}, Concept("golf"))
    (tmp_path / "concepts.txt").write_bytes(edit_concept_file(TableSpec(location), content.encode(), change))
    assert [concept.name for concept in read_concepts(location)] == [*expected, "golf"]


def test_consecutive_capitals_in_a_concept_are_separate_words(create_job):
    titles = {"rowingABoat": "Rowing a boat", "fixingTVSets": "Fixing TV sets", "3DPrinting": "3D printing"}
    titles |= {"burningDVDs": "Burning DVDs"}
    titles |= {"IPhone": "My iPhone"}
    metadata = "id,title\nother,A phone\n" + "".join(f"{name},{title}\n" for name, title in titles.items())
    labels, _ = run_labels(create_job(metadata=metadata, settings={"concepts": list(titles)}))
    assert labels == sorted((name, name) for name in titles)
