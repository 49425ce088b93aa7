"""The implementation of webly. Its public names are those of the `webly` package, and can be imported from either."""

import importlib
import os
from typing import Any

from pipeline.errors import FailureRateError, InputError, WeblyError

_COMMANDS = (
    "bundle clean compare demo explain export fetch history init predict report review run search submit suggest"
)
_MODULES = {name: name for name in _COMMANDS.split()}
_MODULES |= {"promote": "history", "status": "run", "searcher": "search", "predictor": "predict"}
__all__ = ["FailureRateError", "InputError", "WeblyError", *_MODULES]


def __getattr__(name: str) -> Any:
    """Import a command on first use, so that `webly --help` loads no large library."""
    if name not in _MODULES:
        raise AttributeError(f"module 'pipeline' has no attribute '{name}'")
    # OpenMP reads this when PyTorch is imported. By default its threads spin, which is slow if the cores are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    return getattr(importlib.import_module(f"pipeline.apps.commands.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
