"""Loads the optional Harmony library and its vocabulary, off the event loop."""

from __future__ import annotations

import functools
import importlib.metadata
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import anyio

from ..engines import ENGINES, Engine
from ..harmony.markers import FIRST_SPECIAL_ID
from ..harmony.read.tokens import NO_TEXT, Vocabulary
from ..request.prompt import Library
from ..settings import Settings
from ..telemetry.reporter import Reporter

NO_LIBRARY = "the Harmony library is not installed: install harmony-sse's extra `harmony` (openai-harmony)"
NO_VOCABULARY = (
    "the Harmony vocabulary could not be loaded: set TIKTOKEN_ENCODINGS_BASE to a folder that holds o200k_base.tiktoken"
)
_LOAD = "import openai_harmony as h; h.load_harmony_encoding('HarmonyGptOss')"
_DOWNLOAD_SECONDS = 120
_FIRST_PAUSE = 1.0  # seconds after a failed load; it doubles
_LONGEST_PAUSE = 300.0


class _TokenBytes(dict[int, bytes]):
    """Filled as tokens are met, so it holds at most the vocabulary."""

    def __init__(self, encoding: Any) -> None:
        self._decode = encoding.decode

    def __missing__(self, token: int) -> bytes:
        if not 0 <= token < FIRST_SPECIAL_ID:
            return NO_TEXT
        data: bytes = self._decode([token], errors="surrogateescape").encode(errors="surrogateescape")
        self[token] = data
        return data


class Loader:
    def __init__(self, load: Callable[[], Library] | None = None) -> None:
        self._source = load or load_library
        self.library: Library | None = None
        self.problem: str | None = None  # with its cure
        self.finished = threading.Event()
        self.finished_at = math.inf
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            threading.Thread(target=self._run, name="harmony-sse vocabulary", daemon=True).start()

    def wait(self, seconds: float | None = None) -> Loader:
        """For a command, which has no event loop to hold up."""
        self.start()
        self.finished.wait(seconds)
        return self

    def _run(self) -> None:
        try:
            self.library = self._source()
        except ImportError:
            self.problem = NO_LIBRARY
        except Exception:
            self.problem = NO_VOCABULARY
        finally:
            self.finished_at = monotonic()
            self.finished.set()


class Libraries:
    """Has the library loaded for the requests that can use it. Only the first of them wait."""

    def __init__(self, settings: Settings, reporter: Reporter, load: Callable[[], Library]) -> None:
        self._load = load
        self._settings = settings
        self._reporter = reporter
        self._loader = Loader(load)
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE

    def warm_up(self) -> None:
        """Loading the vocabulary holds the GIL for a moment, which is best spent before any stream is open."""
        named = ENGINES.get(self._settings.engine)
        # An engine that is not named shows that it can use the library by having imported it.
        if self._is_wanted(named.needs_vocabulary if named else "openai_harmony" in sys.modules) and is_local():
            self._loader.start()

    async def library(self, engine: Engine, deadline: float) -> Library | None:
        if not self._is_wanted(engine.needs_vocabulary):
            return None
        return await self.any_library(deadline, "tap and resume are off")

    async def any_library(self, deadline: float, loss: str) -> Library | None:
        """`loss` tells the operator what follows if there is none."""
        self._try_again_when_due()
        loader = self._loader
        loader.start()
        self._deadline = self._deadline or deadline
        while not loader.finished.is_set() and monotonic() < self._deadline:
            await anyio.sleep(0.01)
        if loader.problem:
            self._reporter.warn_once(f"{loss}, because {loader.problem}")
        return loader.library

    def _try_again_when_due(self) -> None:
        """A download can fail for a while, and a file can be put in place later."""
        loader = self._loader
        if loader.problem == NO_VOCABULARY and monotonic() >= loader.finished_at + self._pause:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._loader = Loader(self._load)

    def _is_wanted(self, engine_can_use_it: bool) -> bool:
        settings = self._settings
        recovers = engine_can_use_it and (settings.tap or settings.resume)
        return recovers or settings.source == "completions"


def is_local() -> bool:
    """Whether the vocabulary can be had with no download."""
    if os.environ.get("TIKTOKEN_ENCODINGS_BASE"):
        return True
    try:
        importlib.metadata.distribution("oss-harmony")  # vLLM's fork embeds it
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def load_library() -> Library:
    import openai_harmony

    return _load_once(openai_harmony, os.environ.get("TIKTOKEN_ENCODINGS_BASE"))


@functools.lru_cache(maxsize=1)
def _load_once(openai_harmony: Any, folder: str | None) -> Library:
    """Every middleware in the process shares the one copy. `folder` is only part of the cache's key."""
    if not is_local():
        # The library holds the GIL while it downloads, which would freeze every stream.
        # So another process fills its cache first.
        subprocess.run([sys.executable, "-c", _LOAD], check=True, capture_output=True, timeout=_DOWNLOAD_SECONDS)
    encoding = openai_harmony.load_harmony_encoding(openai_harmony.HarmonyEncodingName.HARMONY_GPT_OSS)

    def encode(text: str) -> list[int]:
        return list(encoding.encode(text, allowed_special=set(), disallowed_special=()))

    return Library(encoding, Vocabulary(_TokenBytes(encoding), encode))


class NoVocabulary(Exception):
    """The message has the cure."""


def local_library() -> Library:
    """The process keeps it, so a middleware that asks afterwards has it at once."""
    if not is_local():
        raise NoVocabulary(NO_VOCABULARY)
    loader = Loader().wait()
    if loader.library is None:
        raise NoVocabulary(loader.problem)
    return loader.library
