"""Copies webly's own decoding and scoring modules into a bundle, under another package name and for Python 3.11."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pipeline

SCRIPT_FILE = "predict.py"
RUNTIME_PACKAGE = "webly_runtime"
MIN_PYTHON_VERSION = (3, 11)
_SCRIPT_MODULE = "pipeline.apps.onnx_bundle.script"
_DECODER_MODULE = "pipeline.media.decode"  # Only the decoder's child process imports it.
_REPLACEMENTS = {"pipeline.storage.files": "pipeline.apps.onnx_bundle.local_files"}
_SOURCE_ROOT = Path(pipeline.__file__).parents[1]


class _Backporter(ast.NodeTransformer):
    """Renames the imports of `pipeline`, and removes the syntax that Python 3.11 lacks."""

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        package, separator, submodule = (node.module or "").partition(".")
        if package == "pipeline":
            node.module = RUNTIME_PACKAGE + separator + submodule
        return node

    def visit_TypeAlias(self, node: ast.TypeAlias) -> ast.AST:
        return ast.copy_location(ast.Assign([node.name], ast.Constant(ast.unparse(node.value))), node)

    def generic_visit(self, node: Any) -> ast.AST:
        if hasattr(node, "type_params"):  # Only annotations use them, and those are never evaluated.
            node.type_params = []
        return super().generic_visit(node)


def _get_source_path(module: str) -> Path:
    return _SOURCE_ROOT.joinpath(*_REPLACEMENTS.get(module, module).split(".")).with_suffix(".py")


def _list_imported_modules(tree: ast.Module) -> Iterator[str]:
    """Yield the modules of `pipeline` that `tree` imports at its top level."""
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "pipeline":
            candidates = [node.module or "", *(f"{node.module}.{alias.name}" for alias in node.names)]
            yield from (module for module in candidates if _get_source_path(module).is_file())


def _backport_module(tree: ast.Module) -> str:
    tree = _Backporter().visit(tree)
    index = 0 if ast.get_docstring(tree) is None else 1
    tree.body.insert(index, ast.ImportFrom("__future__", [ast.alias("annotations")], 0))
    source = ast.unparse(tree) + "\n"
    ast.parse(source, feature_version=MIN_PYTHON_VERSION)  # raises SyntaxError for any other newer syntax
    return source


def collect_sources() -> dict[str, str]:
    """Return the source code of the script and of every module that it needs, by path in the bundle."""
    script = _get_source_path(_SCRIPT_MODULE).read_text()
    # The script is meant to be read, so it keeps its comments and layout. It uses only the syntax of Python 3.11.
    sources = {SCRIPT_FILE: script.replace("from pipeline.", f"from {RUNTIME_PACKAGE}.")}
    pending_modules = [_DECODER_MODULE, *_list_imported_modules(ast.parse(script))]
    while pending_modules:
        module = pending_modules.pop()
        path = Path(RUNTIME_PACKAGE, *module.split(".")[1:]).with_suffix(".py")
        if str(path) not in sources:
            tree = ast.parse(_get_source_path(module).read_bytes())
            pending_modules += _list_imported_modules(tree)
            sources[str(path)] = _backport_module(tree)
            sources |= {str(parent / "__init__.py"): "" for parent in path.parents[:-1]}
    return sources
