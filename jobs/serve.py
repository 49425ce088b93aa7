"""An alias of `webly.serve`, for `serve run jobs.serve:build model=bundle` in a checkout."""

from webly.serve import build

__all__ = ["build"]
