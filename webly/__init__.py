"""Learn video concept classifiers from web videos and their titles.

Each command of `webly` is a function here, which is imported on first use:

    import webly
    webly.run("job.yaml", "train.method=mmco")["metrics"]["map"]
"""

from typing import TYPE_CHECKING

import pipeline
from pipeline.errors import FailureRateError, InputError, WeblyError

__all__ = [
    "FailureRateError",
    "InputError",
    "WeblyError",
    "bundle",
    "clean",
    "compare",
    "demo",
    "explain",
    "export",
    "fetch",
    "history",
    "init",
    "predict",
    "predictor",
    "promote",
    "report",
    "review",
    "run",
    "search",
    "searcher",
    "status",
    "submit",
    "suggest",
]

if TYPE_CHECKING:
    from pipeline.apps.commands.bundle import bundle
    from pipeline.apps.commands.clean import clean
    from pipeline.apps.commands.compare import compare
    from pipeline.apps.commands.demo import demo
    from pipeline.apps.commands.explain import explain
    from pipeline.apps.commands.export import export
    from pipeline.apps.commands.fetch import fetch
    from pipeline.apps.commands.history import history, promote
    from pipeline.apps.commands.init import init
    from pipeline.apps.commands.predict import predict, predictor
    from pipeline.apps.commands.report import report
    from pipeline.apps.commands.review import review
    from pipeline.apps.commands.run import run, status
    from pipeline.apps.commands.search import search, searcher
    from pipeline.apps.commands.submit import submit
    from pipeline.apps.commands.suggest import suggest
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'webly' has no attribute '{name}'")
        return getattr(pipeline, name)


def __dir__() -> list[str]:
    return __all__
