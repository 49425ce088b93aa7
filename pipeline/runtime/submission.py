"""A client for a cluster's Ray Jobs API."""

import contextlib
import json
import logging
import os
import shlex
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.errors import InputError, WeblyError
from pipeline.runtime import probe
from pipeline.runtime.connection import override_environment
from pipeline.storage.credentials import redact_credentials


class JobClient:
    def __init__(self, address: str) -> None:
        if not address.startswith(("http://", "https://")):
            raise InputError(f"Invalid --address {address}: expected a dashboard URL, such as http://127.0.0.1:8265.")
        has_token_file = Path("~/.ray/auth_token").expanduser().exists()
        if has_token_file or {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        logging.getLogger("ray").setLevel(logging.ERROR)
        self._address = address
        # Ray would prefer these variables to `address`.
        with self._translate_errors(), override_environment(RAY_ADDRESS=None, RAY_API_SERVER_ADDRESS=None):
            self._client = JobSubmissionClient(address)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        import ray.exceptions

        try:
            yield
        except ray.exceptions.AuthenticationError:
            raise InputError(f"Authentication at {self._address} failed. Set RAY_AUTH_TOKEN to its token.") from None
        except OSError:
            raise InputError(f"No Ray cluster answers at {self._address}.") from None
        except RuntimeError as error:
            raise WeblyError(f"The cluster at {self._address} returned an error: {error}") from None

    def submit_job(self, command: list[str], directory: str, packages: list[str]) -> str:
        runtime_env: dict[str, Any] = {"working_dir": directory}
        if packages:  # Installing several gigabytes can exceed Ray's default timeout of ten minutes.
            runtime_env |= {"pip": packages, "config": {"setup_timeout_seconds": 3600}}
        job_id = f"webly-{uuid.uuid4().hex[:12]}"
        with self._translate_errors():
            return self._client.submit_job(
                entrypoint=shlex.join(command), runtime_env=runtime_env, submission_id=job_id
            )

    def format_job_commands(self, job_id: str) -> dict[str, str]:
        """Return the shell commands that manage a submitted job, by their purpose."""
        # Ray's CLI sends a token only in this mode, which `__init__` may have set for this process alone.
        prefix = "RAY_AUTH_MODE=token " if os.environ.get("RAY_AUTH_MODE") == "token" else ""
        address = redact_credentials(self._address)
        if {"RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"} & os.environ.keys():  # Ray would prefer them to --address.
            prefix += f"RAY_API_SERVER_ADDRESS={shlex.quote(address)} "
        target = ["--address", address, job_id]
        subcommands = {"Follow its log": ["logs", "--follow"], "Get its status": ["status"], "Stop it": ["stop"]}
        return {purpose: prefix + shlex.join(["ray", "job", *words, *target]) for purpose, words in subcommands.items()}

    def wait_for_job(self, job_id: str, show_log: bool) -> tuple[int, str]:
        """Return the job's exit status and its log."""
        printed_length = 0
        while True:
            with self._translate_errors():
                info = self._client.get_job_info(job_id)
                log = self._client.get_job_logs(job_id)
            if show_log:
                print(log[printed_length:], end="", flush=True)
                printed_length = len(log)
            if info.status.is_terminal():
                if show_log and info.driver_exit_code is None and info.status != "SUCCEEDED":
                    print(info.message, file=sys.stderr)
                return 0 if info.status == "SUCCEEDED" else 2 if info.driver_exit_code == 2 else 1, log
            time.sleep(min(1 + len(log) / 1e5, 10) if show_log else 0.3)

    def describe_nodes(self, paths: list[str]) -> list[dict[str, Any]]:
        """Return `probe.describe_node` of each running node."""
        with tempfile.TemporaryDirectory() as directory:
            shutil.copy(probe.__file__, directory)
            Path(directory, "paths.json").write_text(json.dumps(paths))
            job_id = self.submit_job(["python", "probe.py", "paths.json"], directory, [])
            _, log = self.wait_for_job(job_id, show_log=False)
        if probe.OUTPUT_PREFIX not in log:
            raise WeblyError(f"The cluster could not run a small test job: {log.strip()[-300:]}")
        return json.loads(log.partition(probe.OUTPUT_PREFIX)[2].splitlines()[0])
