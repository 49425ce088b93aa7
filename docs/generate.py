"""Regenerates the parts of the manual that come from the code or from benchmarks/measurements.yaml.

Run `python -m docs.generate` in the repository's root. A page requests a block with the two lines below, and
everything between them is replaced. KIND is a key of `_RENDERERS`.

    <!-- generated: KIND ARGUMENT -->
    <!-- end generated -->
"""

import ast
import importlib
import json
import re
import typing
from pathlib import Path

import typer

import pipeline
from benchmarks.recording import read_measurements
from pipeline.cli import app

ROOT = Path(__file__).parents[1]
_BLOCK_PATTERN = re.compile(r"(<!-- generated: (\S+) ?([^\n]*?) -->\n).*?(<!-- end generated -->)", re.DOTALL)
_BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "list", dict: "mapping"}


def _format_table(header, rows, numeric=False):
    alignments = ["---", *["---:" if numeric else "---"] * (len(header) - 1)]
    lines = [[str(cell).replace("|", r"\|") for cell in row] for row in (header, alignments, *rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _describe_parameter(parameter):
    """Return the table row of a command's argument or option."""
    if parameter.param_type_name == "argument":
        return [f"`{parameter.metavar}`", "", parameter.help]
    name = ", ".join(f"`{flag}`" for flag in (*parameter.opts, *parameter.secondary_opts))
    if parameter.is_flag:
        return [name, f"`{parameter.opts[0]}`" if parameter.default else "", parameter.help]
    if parameter.metavar:
        name = f"{name[:-1]} {parameter.metavar}`"
    default = "" if parameter.default is None else f"`{parameter.default}`"
    return [name, "required" if parameter.required else default, parameter.help]


def _render_commands(_):
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        usage = ["webly", name, *(argument.metavar for argument in arguments), *(["[OPTIONS]"] if options else [])]
        table = _format_table(["Parameter", "Default", "Description"], map(_describe_parameter, arguments + options))
        sections.append(f"### {name}\n\n{command.help}\n\n```sh\n{' '.join(usage)}\n```\n\n{table}")
    return "\n\n".join(sections)


def _describe_type(annotation):
    origin = typing.get_origin(annotation)
    arguments = [argument for argument in typing.get_args(annotation) if argument is not type(None)]
    if origin is typing.Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin is typing.Union:
        return " or ".join(map(_describe_type, arguments))
    if origin is list and typing.get_origin(arguments[0]) is typing.Literal:
        return f"list of {_describe_type(arguments[0])}"
    return _TYPE_NAMES.get(origin or annotation, "mapping")


def _describe_field(name, field):
    """Return the table row of a job key."""
    bounds = [
        f"{symbol} {getattr(constraint, attribute):g}"
        for constraint in field.metadata
        for attribute, symbol in _BOUND_SYMBOLS.items()
        if hasattr(constraint, attribute)
    ]
    default = field.default
    if field.is_required() or not isinstance(default, str | int | float):
        default_text = ""
    else:
        default_text = f"`{default if isinstance(default, str) else json.dumps(default)}`"
    return [f"`{name}`", ", ".join([_describe_type(field.annotation), *bounds]), default_text, field.description]


def _render_job_keys(class_path):
    module_name, _, class_name = class_path.rpartition(".")
    settings_class = getattr(importlib.import_module(module_name), class_name)
    fields = {
        name: field for name, field in settings_class.model_fields.items() if name in settings_class.list_job_keys()
    }
    if undescribed_names := [name for name, field in fields.items() if not field.description]:
        raise ValueError(f"{class_name} has fields without a description: {', '.join(undescribed_names)}.")
    rows = [_describe_field(name, field) for name, field in fields.items()]
    return _format_table(["Key", "Type", "Default", "Description"], rows)


def _render_python_functions(_):
    """Return the public functions' signatures and docstrings, read from the source so that PyTorch is not imported."""
    functions = {
        node.name: node
        for path in (ROOT / "pipeline" / "apps" / "commands").glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name in pipeline.__all__
    }
    sections = []
    for name, node in sorted(functions.items()):
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        signature = f"webly.{name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
        sections.append(f"### {name}\n\n```text\n{signature}\n```\n\n{ast.get_docstring(node)}")
    return "\n\n".join(sections)


def _format_figure(value, decimal_count=None):
    if isinstance(value, list):
        return ", ".join(map(_format_figure, value))
    if value is None or isinstance(value, str | bool):
        return "" if value is None else str(value)
    if decimal_count:
        return f"{value:.{decimal_count}f}"
    return f"{value:,}".removesuffix(".0")


def _format_figure_rows(rows, title):
    """Return a table of `rows`, a dict of dicts. If all its figures are fractions, they get equally many decimals."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    figures = [value for row in rows.values() for value in row.values() if value is not None]
    decimal_count = None
    if all(isinstance(value, float) and abs(value) <= 1 for value in figures):
        decimal_count = max(len(f"{value:f}".rstrip("0").partition(".")[2]) for value in figures)
    cells = [
        [name, *(_format_figure(row.get(column), decimal_count) for column in columns)] for name, row in rows.items()
    ]
    return _format_table([title, *columns], cells, numeric=True)


def _format_output(output, title=""):
    """Return tables of a benchmark's output: one of its scalars, one of its flat dicts, and more for nested dicts."""
    scalars = {name: value for name, value in output.items() if not isinstance(value, dict)}
    groups = {name: value for name, value in output.items() if isinstance(value, dict)}
    rows = {name: group for name, group in groups.items() if not any(isinstance(v, dict) for v in group.values())}
    tables = []
    if scalars:
        cells = [[name, _format_figure(value)] for name, value in scalars.items()]
        tables.append(_format_table([title or "Figure", "Value"], cells, numeric=True))
    if rows:
        tables.append(_format_figure_rows(rows, title))
    tables += [_format_output(group, name) for name, group in groups.items() if name not in rows]
    return "\n\n".join(tables)


def _get_record(path):
    """Return the record and the output for `path`, which is NAME or NAME/KEY for one part of the output."""
    name, _, key = path.partition("/")
    record = read_measurements().get(name)
    return record, record and (record["output"][key] if key else record["output"])


def _render_figures(path):
    return _format_output(_get_record(path)[1])


def _render_measurement(path):
    record, output = _get_record(path)
    if record is None:
        return f"`python -m benchmarks {path}` has no recorded run."
    command = f"`{record['command']}`" if record["command"] else "none"
    provenance = [f"Command: {command}", *(f"{key.title()}: {record[key]}" for key in ("hardware", "software", "code"))]
    return f"{_format_output(output)}\n\n<sub>{'. '.join(provenance)}.</sub>"


_RENDERERS = {
    "commands": _render_commands,
    "job-keys": _render_job_keys,
    "python-functions": _render_python_functions,
    "measurement": _render_measurement,
    "figures": _render_figures,
}


def list_pages():
    return sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def render_page(path):
    """Return the text of the page at `path` with its generated blocks up to date."""

    def render_block(match):
        start, kind, argument, end = match.groups()
        return f"{start}\n{_RENDERERS[kind](argument)}\n\n{end}"

    return _BLOCK_PATTERN.sub(render_block, path.read_text())


def write_pages():
    for path in list_pages():
        text = render_page(path)
        if text != path.read_text():
            path.write_text(text)


if __name__ == "__main__":
    write_pages()
