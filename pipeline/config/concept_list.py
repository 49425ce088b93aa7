"""Editing the list under `concepts` in a job file. The text outside the changed items stays as it is."""

import json
import re
import sys
from typing import Any

import yaml

from pipeline.errors import InputError
from pipeline.readers.concept_editing import ConceptChange, check_result, update_cells
from pipeline.readers.concepts import Concept, parse_inline_concepts

_COMMENT = re.compile(r"#[^\r\n]*")

type _Splice = tuple[int, int, str]  # replaces text[start:end]


def _format_item(item: Any, flow_style: bool = True) -> str:
    """Return a name or a mapping as YAML. With `flow_style`, it is one line that is valid in a flow sequence too."""
    options: dict[str, Any] = {"allow_unicode": True, "sort_keys": False, "width": sys.maxsize}
    if flow_style:
        return yaml.safe_dump([item], default_flow_style=True, **options).strip()[1:-1]
    return "\n".join(_format_item({name: value})[1:-1] for name, value in item.items())


def _get_span(item: Any) -> tuple[int, int]:
    """Return the indices of the start and the end of a parsed node or token."""
    return item.start_mark.index, item.end_mark.index


class _ListEditor:
    """Computes the splices that change the items of `sequence`, a node of `text`."""

    def __init__(self, text: str, sequence: yaml.SequenceNode) -> None:
        self._text = text
        self._sequence = sequence
        self._newline = "\r\n" if "\r\n" in text else "\n"
        tokens = list(yaml.scan(text, yaml.SafeLoader))
        self._scalar_spans = [_get_span(token) for token in tokens if isinstance(token, yaml.ScalarToken)]
        separator_type = yaml.FlowEntryToken if sequence.flow_style else yaml.BlockEntryToken
        self._separators = [_get_span(token)[0] for token in tokens if isinstance(token, separator_type)]

    def _get_end(self, node: yaml.Node) -> int:
        """Return the index after a node's last character. The mark of a block node includes later comments."""
        if isinstance(node, yaml.CollectionNode) and not node.flow_style:
            return self._get_end(node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1])
        return len(self._text[: node.end_mark.index].rstrip())

    def _get_line_start(self, index: int) -> int:
        return self._text.rfind("\n", 0, index) + 1

    def _get_line_end(self, index: int) -> int:
        return index + len(re.split(r"[\r\n]", self._text[index:], maxsplit=1)[0])

    def _get_indentation(self, index: int) -> str:
        line = self._text[self._get_line_start(index) : index]
        return line[: len(line) - len(line.lstrip())]

    def _replace_span(self, start: int, end: int, replacement: str) -> list[_Splice]:
        """Return splices that replace a span, and move the comments in it above its first line."""
        bounds = [start]
        for span in self._scalar_spans:
            if start <= span[0] < end:
                bounds += span
        gaps = zip(bounds[::2], [*bounds[1::2], end], strict=True)
        comments = [comment for first, last in gaps for comment in _COMMENT.findall(self._text[first:last])]
        lines = "".join(self._get_indentation(start) + comment + self._newline for comment in comments)
        line_start = self._get_line_start(start)
        line_end = self._get_line_end(end)
        if not (self._text[line_start:start] + replacement + self._text[end:line_end]).strip():
            return [(line_start, line_end + len(self._newline), lines)]
        return [(line_start, line_start, lines), (start, end, replacement)]

    def replace_item(self, index: int, item: Any) -> list[_Splice]:
        node = self._sequence.value[index]
        is_block = isinstance(node, yaml.MappingNode) and not node.flow_style and isinstance(item, dict)
        replacement = _format_item(item, not is_block).replace("\n", self._newline + " " * node.start_mark.column)
        return self._replace_span(node.start_mark.index, self._get_end(node), replacement)

    def remove_item(self, index: int) -> list[_Splice]:
        node = self._sequence.value[index]
        start = node.start_mark.index
        end = self._get_end(node)
        next_separator = min((offset for offset in self._separators if offset >= end), default=len(self._text))
        if self._sequence.flow_style and next_separator < self._sequence.end_mark.index:
            end = len(self._text) - len(self._text[next_separator + 1 :].lstrip(" "))
            return self._replace_span(start, end, "")
        separator = max(offset for offset in self._separators if offset < start)
        if self._sequence.flow_style and "\n" in self._text[separator:start]:  # YAML allows a trailing comma
            return self._replace_span(start, end, "")
        return self._replace_span(separator, end, "")

    def append_item(self, item: Any) -> list[_Splice]:
        last = self._sequence.value[-1]
        end = self._get_end(last)
        if self._sequence.flow_style:
            return [(end, end, f", {_format_item(item)}")]
        dash = max(offset for offset in self._separators if offset < last.start_mark.index)
        line_end = self._get_line_end(end)
        return [(line_end, line_end, f"{self._newline}{self._get_indentation(dash)}- {_format_item(item)}")]


def _simplify_item(row: dict[str, Any]) -> Any:
    """Return the name alone for a mapping whose other values are empty."""
    row = {name: value for name, value in row.items() if value not in ("", [])}
    return row["concept"] if len(row) == 1 else row


def _splice_text(text: str, splices: list[_Splice]) -> str:
    for start, end, replacement in sorted(splices, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text


def read_listed_concepts(location: str, content: bytes) -> list[Concept]:
    """Return the concepts that the job file at `location` lists, given its `content`."""
    try:
        document = yaml.safe_load(content)
    except yaml.YAMLError:
        document = None
    if not isinstance(document, dict) or not isinstance(document.get("concepts"), list):
        raise InputError(f"{location} no longer has a valid list of `concepts`. Fix it, and restart `webly review`.")
    return parse_inline_concepts(document["concepts"])


def edit_listed_concepts(location: str, content: bytes, change: ConceptChange) -> bytes:
    """Return the `content` of the job file at `location` after `change`."""
    encoding = json.detect_encoding(content[:4])
    text = content.decode(encoding)
    document = yaml.safe_load(text)
    items = document.pop("concepts")
    root = yaml.compose(text, yaml.SafeLoader)
    assert root
    sequence = next((value for key, value in root.value if key.value == "concepts"), None)
    if not isinstance(sequence, yaml.SequenceNode):
        raise InputError(f"{location} merges `concepts` from another mapping. Make this change in the file.")
    editor = _ListEditor(text, sequence)
    rows = [item if isinstance(item, dict) else {"concept": item} for item in items]
    splices = []
    for index, cells in update_cells(rows, change, prefers_lists=True).items():
        if cells is None:
            splices += editor.remove_item(index)
        elif index < len(rows):
            splices += editor.replace_item(index, _simplify_item(rows[index] | cells))
        else:
            splices += editor.append_item(_simplify_item(cells))
    new_content = _splice_text(text, splices).encode(encoding)

    def read_result() -> list[Concept]:
        try:
            new_document = yaml.safe_load(new_content)
        except yaml.YAMLError:  # an anchor was removed
            return []
        new_items = new_document.pop("concepts")
        return parse_inline_concepts(new_items) if new_document == document else []

    check_result(location, read_result, change)
    return new_content
