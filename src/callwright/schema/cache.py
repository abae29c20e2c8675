"""An LRU cache for objects built from schemas, bounded by their estimated total size."""

import functools
import operator
import threading
from collections.abc import Callable, Hashable

import cachetools

from callwright.limits import MIB

_CAPACITY_BYTES = 4 * MIB
_ENTRY_OVERHEAD_BYTES = 1024


def cache_by_schema[T](build: Callable[..., T]) -> Callable[..., T]:
    """Cache `build(encoded_schema, *arguments)` for the most recently used 4 MiB of schemas."""
    # `cachetools.cached` is not used because its key class doubles the cost of a hit.
    entries: cachetools.LRUCache[Hashable, tuple[T, int]] = cachetools.LRUCache(
        _CAPACITY_BYTES, getsizeof=operator.itemgetter(1)
    )
    lock = threading.Lock()

    @functools.wraps(build)
    def get_result(encoded_schema: bytes, *arguments: Hashable) -> T:
        key = (encoded_schema, arguments)
        with lock:
            try:
                return entries[key][0]
            except KeyError:
                pass
        result = build(encoded_schema, *arguments)
        with lock:
            entries[key] = (result, _estimate_entry_size(encoded_schema, result))
        return result

    return get_result


def _estimate_entry_size(encoded_schema: bytes, result: object) -> int:
    """Include the cost that `result` reports, since a short schema can compile to a large one."""
    pattern_bytes: int = getattr(result, "pattern_bytes", 0)
    step_count: int = getattr(result, "steps", 0)
    size = _ENTRY_OVERHEAD_BYTES + len(encoded_schema) + pattern_bytes // 32 + step_count * 8
    # An entry larger than the capacity could not be stored, so every request would rebuild it.
    return min(size, _CAPACITY_BYTES)
