"""Cataloging 20,000 objects on a local S3 server that adds 20 ms to each request.

The baseline fingerprints each object with three ranged reads on 16 threads, as release 0.1.0 does. It is timed on a
tenth of the objects, without its listing.
"""

import contextlib
import logging
import multiprocessing
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.timing import run_webly, time_call
from pipeline.readers.videos.fingerprints import compute_fingerprint
from pipeline.storage import files

_DELAY_SECONDS = 0.02
_ENVIRONMENT = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_EC2_METADATA_DISABLED": "true"}


def _serve_objects(count, pipe):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
    from moto.s3.models import s3_backends
    from werkzeug.serving import make_server

    backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    backend.create_bucket("bucket", "us-east-1")
    content = random.randbytes(200_000)
    for number in range(count):
        backend.put_object("bucket", f"videos/cat {number}.mp4", str(number).encode() + content)
    application = DomainDispatcherApplication(create_backend_app)

    def handle_with_delay(*request):
        time.sleep(_DELAY_SECONDS)
        return application(*request)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, handle_with_delay, threaded=True)
    pipe.send(server.port)
    server.serve_forever()


@contextlib.contextmanager
def serve_bucket(count):
    """Yield the URI of a bucket with `count` videos."""
    os.environ.update(_ENVIRONMENT)
    receiver, sender = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=_serve_objects, args=(count, sender))
    server.start()
    try:
        yield f"s3://bucket/videos?endpoint_override=127.0.0.1:{receiver.recv()}&scheme=http&region=us-east-1"
    finally:
        server.kill()


def _read_fingerprint(location):
    with files.open_file(location) as file:
        return compute_fingerprint(file)


def run_benchmark(directory, size):
    count = int(20_000 * size)
    with serve_bucket(count) as videos, ThreadPoolExecutor(16) as pool:
        (directory / "concepts.txt").write_text("cat\n")
        (directory / "job.yaml").write_text(f"videos: {videos}\nconcepts: concepts.txt\n")
        locations = [files.join(videos, f"cat {number}.mp4") for number in range(count // 10)]
        baseline_seconds = 10 * time_call(lambda: list(pool.map(_read_fingerprint, locations)))
        seconds = run_webly("run", directory / "job.yaml", "--until=catalog").seconds
    return {
        "ratio": baseline_seconds / seconds,
        "seconds": seconds,
        "objects_per_s": count / seconds,
        "baseline_seconds": baseline_seconds,
    }
