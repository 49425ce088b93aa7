"""Captures webly's INFO records, without changing what the application's logging configuration shows."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

type RecordConsumer = Callable[[logging.LogRecord], None]

_logger = logging.getLogger("pipeline")
_lock = threading.Lock()


class _TeeHandler(logging.Handler):
    """Passes each record to the `consumers`, and to the logger's original handlers if its original level allows."""

    def __init__(self) -> None:
        super().__init__()
        self.consumers: list[RecordConsumer] = []
        self._original = logging.Logger(_logger.name)

    def attach_to_logger(self) -> None:
        self._original.level = _logger.level
        self._original.handlers = _logger.handlers
        self._original.propagate = _logger.propagate
        self._original.parent = _logger.parent
        _logger.handlers = [self]
        _logger.propagate = False
        _logger.setLevel(min(_logger.getEffectiveLevel(), logging.INFO))

    def detach_from_logger(self) -> None:
        _logger.handlers = self._original.handlers
        _logger.propagate = self._original.propagate
        _logger.setLevel(self._original.level)

    def emit(self, record: logging.LogRecord) -> None:
        for consume in list(self.consumers):
            consume(record)
        if record.levelno >= (logging.getLogger(record.name).level or self._original.getEffectiveLevel()):
            self._original.callHandlers(record)


_handler = _TeeHandler()


@contextlib.contextmanager
def capture_records(consume: RecordConsumer) -> Iterator[None]:
    """Call `consume` with each record of level INFO or higher that webly logs in this process."""
    with _lock:
        if not _handler.consumers:
            _handler.attach_to_logger()
        _handler.consumers.append(consume)
    try:
        yield
    finally:
        with _lock:
            _handler.consumers.remove(consume)
            if not _handler.consumers:
                _handler.detach_from_logger()
