"""Limits on the combined cost of a request's schemas, which also bound many cheap schemas."""

import functools
from collections.abc import Sequence
from typing import Literal

from callwright.errors import RequestError
from callwright.limits import Limits
from callwright.schema.patterns import measure_compiled_size

_SUBSCHEMA_BYTES = 1024
# This charge bounds the time that `normalize_pattern` spends on long patterns.
_PATTERN_CHARACTER_BYTES = 128


class SchemaBudget:
    """A running total that may not exceed the field `limit_name` of `limits`."""

    def __init__(
        self, limits: Limits, limit_name: Literal["pattern_bytes", "schema_steps"]
    ) -> None:
        self._limit_name = limit_name
        self._limit: int = getattr(limits, limit_name)
        self.total_cost = 0

    def add_cost(self, cost: int) -> None:
        """Add `cost` to the total. Raises RequestError if the total exceeds the limit."""
        self.total_cost += cost
        if self.total_cost > self._limit:
            raise RequestError(
                f"The request's schemas together exceed the limit {self._limit_name} of "
                f"{self._limit:,}. Send fewer tools or simpler schemas.",
                param="tools",
            )


def estimate_compiled_bytes(encoded_schema: bytes, patterns: Sequence[str], limits: Limits) -> int:
    """Estimate the compiled size of a schema that contains `patterns`.

    Raises RequestError as soon as the estimate exceeds `limits.pattern_bytes`.
    """
    budget = SchemaBudget(limits, "pattern_bytes")
    subschema_count = sum(map(encoded_schema.count, (b"{", b":true", b":false")))
    budget.add_cost(_SUBSCHEMA_BYTES * subschema_count)
    if patterns:
        budget.add_cost(_PATTERN_CHARACTER_BYTES * sum(map(len, patterns)))
        measure_once = functools.cache(measure_compiled_size)
        for pattern in patterns:
            budget.add_cost(measure_once(pattern))
    return budget.total_cost
