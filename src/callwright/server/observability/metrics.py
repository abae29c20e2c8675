"""Prometheus metrics. Every label has a bounded number of values."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, multiprocess

from callwright.adjustments import Adjustment
from callwright.errors import ViolationType
from callwright.server.observability.log import RequestRecord

CONTENT_TYPE = prometheus_client.CONTENT_TYPE_PLAIN_0_0_4
BUCKET_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
MAX_FIELD_LABEL_COUNT = 100
MAX_TOKEN_COUNT = 1 << 32
_FIELD_NAME = re.compile(r"[A-Za-z_]{1,40}")


class Metrics:
    """The metrics of one process."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._field_labels: set[str] = set()
        self._requests = self._create_counter(
            "requests", "Requests, by final status.", "route", "status"
        )
        self._tokens = self._create_counter(
            "tokens", "Tokens. Cached ones also count as input.", "kind"
        )
        self._violations = self._create_counter(
            "violations", "Violations of the tool policy.", "kind", "outcome"
        )
        self._adjustments = self._create_counter(
            "adjusted", "Requests with this field adjusted.", "field"
        )
        self._repairs = self._create_counter(
            "repairs", "Requests whose output needed this type of repair.", "type"
        )
        self._request_seconds = self._create_histogram(
            "request_seconds", "Time to the end of a response."
        )
        self._first_event_seconds = self._create_histogram(
            "first_event_seconds", "Time to a stream's first event."
        )
        self._in_flight_gauge = Gauge(
            "callwright_requests_in_flight",
            "Requests being served.",
            registry=self._registry,
            multiprocess_mode="livesum",
        )
        # Updating a series is slow, so a single process does it only when it is scraped. A worker
        # does it at once, because another worker may receive the scrape.
        self._is_worker = "PROMETHEUS_MULTIPROC_DIR" in os.environ
        self._in_flight_count = 0
        self._pending_increments: defaultdict[Counter, int] = defaultdict(int)
        # Every request uses these series, and `labels` costs more than updating one.
        self._get_request_counter = functools.cache(self._requests.labels)
        self._get_token_counter = functools.cache(self._tokens.labels)
        self._get_duration_histogram = functools.cache(self._request_seconds.labels)

    def add_in_flight(self, request_count: int) -> None:
        self._in_flight_count += request_count
        if self._is_worker:
            self._in_flight_gauge.set(self._in_flight_count)

    def record_request(self, record: RequestRecord, adjustments: Sequence[Adjustment]) -> None:
        model = record.model
        self._pending_increments[self._get_request_counter(model, record.route, record.status)] += 1
        self._get_duration_histogram(model, record.route).observe(record.ms / 1000)
        if record.first_ms is not None:
            self._first_event_seconds.labels(model, record.route).observe(record.first_ms / 1000)
        if model:
            self._record_tokens(model, "input", record.input_tokens)
            self._record_tokens(model, "cached", record.cached_tokens)
            self._record_tokens(model, "output", record.output_tokens)
        if record.violation:
            self._violations.labels(model, record.violation, "rejected").inc()
        for code in record.retried:
            if code in ViolationType:
                self._violations.labels(model, code, "retried").inc()
        for violation_type in record.tolerated:
            self._violations.labels(model, violation_type, "delivered").inc()
        for label in {self._get_field_label(adjustment.field) for adjustment in adjustments}:
            self._adjustments.labels(model, label).inc()
        for repair_type in {adjustment.repair_type for adjustment in adjustments} - {None}:
            self._repairs.labels(model, repair_type).inc()
        if self._is_worker:
            self._apply_increments()

    def render_text(self) -> bytes:
        """Return the metrics of all workers in Prometheus's text format."""
        self._apply_increments()
        self._in_flight_gauge.set(self._in_flight_count)
        registry = self._registry
        if self._is_worker:  # Each worker writes its values to PROMETHEUS_MULTIPROC_DIR.
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return prometheus_client.generate_latest(registry)

    def _apply_increments(self) -> None:
        while self._pending_increments:
            series, increment = self._pending_increments.popitem()
            series.inc(increment)

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(
            f"callwright_{name}", description, ("model", *labels), registry=self._registry
        )

    def _create_histogram(self, name: str, description: str) -> Histogram:
        return Histogram(
            f"callwright_{name}",
            description,
            ("model", "route"),
            registry=self._registry,
            buckets=BUCKET_SECONDS,
        )

    def _record_tokens(self, model: str, token_type: str, token_count: int) -> None:
        series = self._get_token_counter(model, token_type)  # A new series starts at 0.
        if 0 < token_count < MAX_TOKEN_COUNT:  # An upstream can report any number.
            self._pending_increments[series] += token_count

    def _get_field_label(self, field_path: str) -> str:
        """A client can send any number of field names, so the number of labels is limited."""
        match = _FIELD_NAME.match(field_path)
        label = match[0] if match else "other"
        if len(self._field_labels) < MAX_FIELD_LABEL_COUNT:
            self._field_labels.add(label)
        return label if label in self._field_labels else "other"
