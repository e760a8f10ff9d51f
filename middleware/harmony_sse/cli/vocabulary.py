"""The vocabulary for a command that may wait for it, but must not download it."""

from __future__ import annotations

from ..exchange.library import NO_VOCABULARY, Loader, is_local
from ..request.prompt import Library


class NoVocabulary(Exception):
    """The message has the cure."""


def local_library() -> Library:
    """The process keeps it, so a middleware that asks afterwards has it at once."""
    if not is_local():
        raise NoVocabulary(NO_VOCABULARY)
    loader = Loader()
    loader.start()
    loader.finished.wait()
    if loader.library is None:
        raise NoVocabulary(loader.problem)
    return loader.library
