import dataclasses
import gzip
import io
import json
import random

import polars as pl
import pytest

from pipeline import InputError
from pipeline.apps.review.concept_changes import ConceptEdit, compute_change
from pipeline.apps.review.concept_source import ConceptSource, invert_changes, write_changes
from pipeline.config.loading import load_job
from pipeline.readers.annotations.pairs import read_labels
from pipeline.readers.concepts import Concept
from pipeline.readers.tables.table_spec import TableSpec

RECORDS = [
    {"concept": "rain", "synonyms": ["shower"], "owner": "Zoë", "priority": 1},
    {"concept": "snow", "synonyms": [], "owner": None, "priority": 2},
    {"concept": "fog", "synonyms": ["mist", "haze"], "owner": "Al", "priority": 3},
]
CSV = 'Owner,Name,Aliases\nZoë,rain,shower\n,snow,\n"Al, Jr",fog,mist|haze\n'
BLOCK_LIST = """\
concepts:  # first
  # second
  - rain  # third
  - concept: snow  # fourth
    # fifth
    synonyms:
      - "sleet #1"  # sixth

  - {concept: fog, exclude: [horn]}
# seventh
seed: 1"""


def serialize_parquet(frame):
    stream = io.BytesIO()
    frame.write_parquet(stream)
    return stream.getvalue()


FILES = {
    "plain.txt": b"# Weather\r\nrain\r\n\r\nsnow\r\nfog",
    "numbered.txt": "1. rain\n2. snow\n3. fog\n".encode("utf-16"),
    "list.txt.gz": gzip.compress(b"rain\nsnow\nfog\n"),
    "single.csv": b"concept\nrain\nsnow\nfog\n",
    "table.csv": CSV.encode(),
    "excel.csv": "\ufeffConcepts\r\n\r\nconcept;synonyms;by\r\nrain;a, b;Zoë\r\nsnow\r\nfog;;\r\nRain;c;\r\n".encode(),
    "unquoted.tsv": 'concept\towner\nrain\t"Zoë" Jr\nsnow\t\nfog\tAl\n'.encode("utf-16"),
    "array.json": json.dumps(RECORDS, indent=4).encode(),
    "lines.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS).encode(),
    "table.parquet": serialize_parquet(pl.DataFrame(RECORDS).cast({"priority": pl.Int8})),
    "flow.yaml": b"concepts: [rain, 'snow', fog]  # first\n",
    "multiline.yaml": b"concepts: [\r\n  rain,  # first\r\n  snow,\r\n  fog  # second\r\n]\r\n",
    "block.yaml": BLOCK_LIST.encode(),
    "unindented.yaml": b"concepts:\n- rain\n- snow\n- fog",
}


def create_source(directory, name, content, *overrides):
    job = directory / "job.yaml"
    if name.endswith(".yaml"):
        job.write_bytes(b"metadata: metadata.csv\n" + content)
    else:
        (directory / name).write_bytes(content)
        job.write_text(f"metadata: metadata.csv\nconcepts: {name}\n")
    return ConceptSource(load_job(job, overrides), overrides)


def apply_edit(source, **fields):
    """Return the intended concepts and the change of the file."""
    content, concepts = source.read_concepts()
    change = compute_change(concepts, ConceptEdit(**fields))
    file_change = source.edit_content(content, change)
    write_changes([file_change], "was changed.")
    return change.list_new_concepts(), file_change


def drop_indices(concepts):
    return [dataclasses.replace(concept, indices=()) for concept in concepts]


def draw_edit(generator, concepts, step):
    """Return a valid edit, with text that needs quoting in some format."""
    concept = generator.choice(concepts)
    text = generator.choice(["x{}", "=A{}", "é {}: #y", '"q" {}', "{}", "a{}, b", "[z{}]", "- {}", "it's {}"])
    text = text.format(step + 10)
    edits = [
        {"action": "add", "concept": text},
        {"action": "rename", "text": text, "keepsSynonym": generator.random() < 0.5},
        {"action": "describe", "text": text},
        {"action": "group", "text": text, "concepts": [item.name for item in generator.sample(concepts, 2)]},
        {"action": "addPhrases", "column": generator.choice(["synonyms", "exclude"]), "text": f"p{step}, {step}"},
        *[{"action": "remove"}] * (len(concepts) > 2),
        *[{"action": "removePhrase", "text": phrase} for phrase in concept.synonyms[:1]],
    ]
    return {"concept": concept.name} | generator.choice(edits)


@pytest.mark.parametrize("name", FILES)
def test_random_edits_are_read_back_keep_comments_and_are_undone_exactly(tmp_path, name):
    for seed in range(4):
        generator = random.Random(f"{name} {seed}")
        source = create_source(tmp_path, name, FILES[name])
        original, concepts = source.read_concepts()
        changes = []
        for step in range(8):
            concepts, change = apply_edit(source, **draw_edit(generator, concepts, step))
            assert drop_indices(source.read_concepts()[1]) == drop_indices(concepts)
            changes.append(change)
        for comment in (b"first", b"second", b"third", b"fourth", b"fifth", b"sixth", b"seventh", b"Weather"):
            assert (comment in changes[-1].new_content) == (comment in original)
        assert json.detect_encoding(changes[-1].new_content[:2]) == json.detect_encoding(original[:2])
        write_changes(invert_changes(changes), "was changed.")
        assert source.read_concepts()[0] == original


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain.txt", "concept,synonyms,exclude,note\r\nrain,drizzle|downpour,,Weather\r\nfog,,,\r\nhail,,,\r\n"),
        ("table.csv", 'Owner,Name,Aliases\nZoë,rain,shower|drizzle|downpour\n"Al, Jr",fog,mist|haze\n,hail,\n'),
        ("unquoted.tsv", 'concept\towner\tsynonyms\nrain\t"Zoë" Jr\tdrizzle|downpour\nfog\tAl\t\nhail\t\t\n'),
        ("flow.yaml", "concepts: [{concept: rain, synonyms: [drizzle, downpour]}, fog, hail]  # first\n"),
        ("unindented.yaml", "concepts:\n- {concept: rain, synonyms: [drizzle, downpour]}\n- fog\n- hail"),
    ],
)
def test_an_edit_changes_nothing_else_in_the_file(tmp_path, name, expected):
    source = create_source(tmp_path, name, FILES[name])
    apply_edit(source, action="remove", concept="snow")
    apply_edit(source, action="addPhrases", concept="rain", text="drizzle, downpour;  DRIZZLE")
    content = apply_edit(source, concept="hail")[1].new_content
    assert content.decode(json.detect_encoding(content)).removeprefix("metadata: metadata.csv\n") == expected


def test_typed_tables_keep_their_types(tmp_path):
    expected = [RECORDS[0] | {"synonyms": ["shower", "drizzle"]}, *RECORDS[1:]]
    contents = {}
    for name in ("array.json", "table.parquet"):
        source = create_source(tmp_path, name, FILES[name])
        contents[name] = apply_edit(source, action="addPhrases", concept="rain", text="drizzle")[1].new_content
    assert contents["array.json"].decode() == json.dumps(expected, indent=4, ensure_ascii=False) + "\n"
    frame = pl.read_parquet(contents["table.parquet"])
    assert frame.to_dicts() == expected and frame.schema["priority"] == pl.Int8


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"concept": "  RAIN "}, "already has the concept 'rain'"),
        ({"concept": "not rain"}, "is a query"),
        ({"concept": "NOT hail"}, "is a query"),
        ({"concept": "rain and fog"}, "is a query"),
        ({"concept": "hail or sleet"}, "is a query"),
        ({"concept": "?"}, "letter or digit"),
        ({"concept": "x" * 301}, "at most 300"),
        ({"concept": "mist"}, "former name of 'fog'"),
        ({"action": "rename", "concept": "fog", "text": "not rain"}, "is a query"),
        ({"action": "addPhrases", "concept": "rain", "text": "Light  Shower, rain"}, "already has"),
        ({"action": "addPhrases", "concept": "rain", "column": "exclude", "text": "light shower"}, "cannot be both"),
        ({"action": "remove", "concept": "snow"}, "has no concept 'snow'"),
    ],
)
def test_an_invalid_edit_is_refused(fields, message):
    concepts = [Concept("rain", ("light shower",)), Concept("fog", former_names=("mist",))]
    with pytest.raises(InputError, match=message):
        compute_change(concepts, ConceptEdit(**fields))
    assert compute_change(concepts, ConceptEdit(concept="rock and roll")).added == Concept("rock and roll")


def test_the_reason_for_read_only_concepts_is_true(tmp_path):
    assert create_source(tmp_path, "flow.yaml", FILES["flow.yaml"]).explain_read_only() is None
    assert "command line" in create_source(tmp_path, "table.csv", CSV.encode(), "concepts=[a, b]").explain_read_only()
    source = create_source(tmp_path, "table.csv", CSV.encode())
    assert "`model:`" in ConceptSource(source.job.model_copy(update={"model": "model"}), []).explain_read_only()
    (tmp_path / "table.csv").chmod(0o444)
    assert "table.csv or its directory is read-only" in source.explain_read_only()


def test_an_edit_that_would_be_misread_is_refused(tmp_path):
    source = create_source(tmp_path, "table.csv", CSV.encode(), "columns={group: false}")
    with pytest.raises(InputError, match="would not be read as intended"):
        apply_edit(source, action="group", concepts=["rain"], text="wet")


def test_a_new_concept_in_a_vocabulary_has_no_index(tmp_path):
    source = create_source(tmp_path, "vocabulary.csv", b"Index,Name\n7,rain\n2,snow\n")
    apply_edit(source, concept="hail")
    assert [concept.indices for concept in source.read_concepts()[1]] == [(7,), (2,), ()]


def test_a_list_of_labels_is_split_after_one_of_its_concepts_is_removed(tmp_path):
    (path := tmp_path / "labels.csv").write_text('id,concept\na,"rain, snow"\nb,snow\nc,"rain, heavy"\n')
    labels = pl.concat(read_labels(TableSpec(str(path), concept_names=["rain"])))
    assert labels["concept"].to_list() == ["rain", "snow", "snow", "rain, heavy"]
