"""Searches side by side, and keeps what it finds in the cache, so that a second process does not search."""

import contextlib
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kgen.build.fingerprints import generator_digest
from kgen.dispatch.choosing import Best, Chooser
from kgen.engines.tuning import table_paths
from kgen.symbolic import Values
from kgen.toolchain import cache

_KIND = "chosen"
_SEARCHING = threading.Lock()  # a process has one interpreter to search with, and one place for its warnings
_PATIENCE_S = 0.3  # about what it takes to start another
# `multiprocessing` would run the user's script again in the child.
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as child; child.answer_parent()"


class CachedChooser(Chooser):
    def best(self, sizes: Values, changing: Collection[str] = (), is_listed: bool = False) -> Best:
        question = self.program.kernel, self.addresses, sorted(sizes.items()), sorted(changing), is_listed
        tables = map(Path.read_bytes, table_paths(self.program, self.target))
        key = cache.digest([generator_digest(), self.target.name, repr(question), *tables])
        entry = cache.find(_KIND, key) or _search_anywhere(key, self, sizes, changing, is_listed)
        answer: tuple[Best, list[Warning]] = pickle.loads(entry.path.read_bytes())
        best, messages = answer
        for message in messages:  # as of a row in a table that no longer applies
            with _SEARCHING:
                warnings.warn(message, stacklevel=1)
        return best


def _search_anywhere(key: str, *question: Any) -> cache.Entry:
    """In a child process, if another thread keeps this one busy. Should the child fail, a search here says why."""
    if not _SEARCHING.acquire(timeout=_PATIENCE_S):
        command, asked = [sys.executable or "", "-c", _CHILD, *sys.path], pickle.dumps((key, *question))
        with contextlib.suppress(OSError):  # an embedded Python has no executable
            if subprocess.run(command, input=asked, capture_output=True, check=False).returncode == -signal.SIGINT:
                raise KeyboardInterrupt
        if entry := cache.find(_KIND, key):
            return entry
        _SEARCHING.acquire()
    try:
        return _search(key, *question)
    finally:
        _SEARCHING.release()


def _search(key: str, *question: Any) -> cache.Entry:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        best = Chooser.best(*question)
    return cache.store(_KIND, key, pickle.dumps((best, [warning.message for warning in caught])), {})


def answer_parent() -> None:
    _search(*pickle.load(sys.stdin.buffer))
