"""Renders the single HTML page of the app and the report, with its style sheets and modules inlined."""

import base64
import hashlib
import json
import re
from importlib import resources
from string import Template
from typing import Any

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)


def _read_asset(name: str) -> str:
    return resources.files(__package__).joinpath("static", name).read_text("utf-8")


def _join_style_sheets() -> str:
    """Return page.css followed by the other style sheets, which may therefore override it."""
    names = {asset.name for asset in resources.files(__package__).joinpath("static").iterdir()}
    other_names = sorted(name for name in names - {"page.css"} if name.endswith(".css"))
    return "".join(map(_read_asset, ["page.css", *other_names]))


def _bundle_module(module: str, visited: set[str]) -> str:
    """Return the source of `module` after that of its imports. A page opened from a file cannot import modules."""
    if module in visited:
        return ""
    visited.add(module)
    source = _read_asset(module)
    return "".join(_bundle_module(name, visited) for name in _IMPORT.findall(source)) + _IMPORT.sub("", source)


def render_page(report: dict[str, Any] | None) -> str:
    """Return the report's page, or for None the app's. User text is only in JSON, and is shown in text nodes."""
    script = _bundle_module("main.js", set())
    return Template(_read_asset("page.html")).substitute(
        style=_join_style_sheets(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(report, ensure_ascii=False, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        sources="img-src data:" if report else "img-src 'self' data:; media-src blob:; connect-src 'self'",
    )
