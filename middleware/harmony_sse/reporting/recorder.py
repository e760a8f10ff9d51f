"""Writes recorded turns to a folder, in a thread of its own. What goes wrong there costs only recordings."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from ..base.codec import dumps
from ..repairs import Report
from ..request.options import Options
from ..settings import Settings
from .recording import recording_of
from .tape import Tape

_MAX_WAITING = 16  # turns; past that the disk is too slow, and more are not recorded
_OURS = "turn-????????T*.json"


class Recorder:
    def __init__(self, settings: Settings, warn_once: Callable[[str], None]) -> None:
        self._folder = Path(settings.record)
        self._max_files = settings.max_recorded_files
        self._max_bytes = settings.max_recorded_bytes
        self._warn_once = warn_once
        self._places = threading.Semaphore(_MAX_WAITING)
        self._thread = ThreadPoolExecutor(1, "harmony-sse recorder")

    def keep(self, report: Report, options: Options, tape: Tape) -> None:
        if options.echoes_prompt:
            return
        if self._places.acquire(blocking=False):
            self._thread.submit(self._write_safely, report, options, tape)
        else:
            self._warn_once("a turn was not recorded, as the disk is not keeping up")

    def _write_safely(self, report: Report, options: Options, tape: Tape) -> None:
        try:
            now = datetime.now(UTC)
            data = dumps(recording_of(report, options, tape, now.isoformat()))
            self._write(f"turn-{now:%Y%m%dT%H%M%S.%f}-{report.cause}-{os.urandom(3).hex()}.json", data)
        except OSError as error:
            self._warn_once(f"a turn was not recorded: {error.strerror}")
        except Exception as error:
            self._warn_once(f"a turn was not recorded: {type(error).__name__}")
        finally:
            self._places.release()

    def _write(self, name: str, data: bytes) -> None:
        if len(data) > self._max_bytes:
            self._warn_once(f"a turn was not recorded, as it is over max_recorded_bytes={self._max_bytes}")
            return
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._make_room(len(data))
        unfinished = self._folder / f".{name}"  # so that nobody reads half a file
        try:
            with open(unfinished, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(data)
            unfinished.rename(self._folder / name)
        finally:
            unfinished.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """The oldest go. The folder is read each time, as other workers write to it too."""
        for count, path in enumerate(sorted(self._folder.glob(_OURS), reverse=True), 2):
            with suppress(FileNotFoundError):
                size += path.stat().st_size
                if count > self._max_files or size > self._max_bytes:
                    path.unlink()
