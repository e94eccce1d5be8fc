"""Keep Numba's machine code on disk, wherever the package is installed and however many processes start at once."""

import hashlib
import pickle
import warnings
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

_DIGEST_BYTES = hashlib.sha256().digest_size

# These files decide how every kernel is compiled.
_COMPILER = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("numba_*.py"))))).digest()


class _OneFileEach(IndexDataCacheFile):
    """Numba numbers a function's files in a shared index. Two processes that compile it for different types at the same
    time pick the same number, and one of the types then finds the other's code. So name each file by what it holds."""

    def _name(self, key: Any) -> str:
        digest = hashlib.sha256(repr((key, numba.__version__, _COMPILER)).encode()).digest()
        return self._data_name(int.from_bytes(digest[:12]))

    def _dump(self, content: Any) -> bytes:
        """Damaged machine code would load and then crash, so each file ends with its own checksum."""
        pickled = super()._dump(content)
        return pickled + hashlib.sha256(pickled).digest()

    def _load_data(self, name: str) -> Any:
        stored = Path(self._data_path(name)).read_bytes()
        if hashlib.sha256(pickled := stored[:-_DIGEST_BYTES]).digest() != stored[-_DIGEST_BYTES:]:
            raise ValueError(f"{name} fails its checksum")
        return pickle.loads(pickled)

    def save(self, key: Any, data: Any) -> None:
        try:
            self._save_data(self._name(key), (key, data))
        except OSError:
            _warn()

    def load(self, key: Any) -> Any:
        try:
            stored_key, data = self._load_data(self._name(key))
        except Exception:  # It is missing or damaged. Either way it is compiled anew.
            return None
        return data if stored_key == key else None


def _warn() -> None:
    warnings.warn(
        "tsolve cannot keep its compiled CPU kernels, so each process will compile them again. "
        "Set NUMBA_CACHE_DIR to a folder that it can write to.",
        stacklevel=1,
    )


def cached(dispatcher: Any) -> Any:
    """In place of `cache=True`. The function's name must hold a digest of its sources, whose times are not compared."""
    try:
        cache = FunctionCache(dispatcher.py_func)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written to.
        _warn()
        return dispatcher
    cache._cache_file = _OneFileEach(cache.cache_path, cache._impl.filename_base, None)
    dispatcher._cache = cache
    return dispatcher
