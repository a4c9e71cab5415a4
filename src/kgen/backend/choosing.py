"""Keeps what the search finds in the cache, so that a second process does not search."""

import pickle
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kgen.build.fingerprints import generator_digest
from kgen.dispatch.choosing import Best, Chooser
from kgen.engines.tuning import table_paths
from kgen.symbolic import Values
from kgen.toolchain import cache


class CachedChooser(Chooser):
    def best(self, sizes: Values, changing: Collection[str] = (), is_listed: bool = False) -> Best:
        def search() -> tuple[bytes, dict[str, Any]]:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                best = Chooser.best(self, sizes, changing, is_listed)
            return pickle.dumps((best, [warning.message for warning in caught])), {}

        question = self.program.kernel, self.addresses, sorted(sizes.items()), sorted(changing), is_listed
        tables = map(Path.read_bytes, table_paths(self.program, self.target))
        key = cache.digest([generator_digest(), self.target.name, repr(question), *tables])
        entry = cache.find_or_make("chosen", key, search)
        answer: tuple[Best, list[Warning]] = pickle.loads(entry.path.read_bytes())
        best, messages = answer
        for message in messages:  # as of a row in a table that no longer applies
            warnings.warn(message, stacklevel=1)
        return best
