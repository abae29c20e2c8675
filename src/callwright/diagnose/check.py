"""`callwright check`: send the probes to an endpoint, one at a time, and build the report."""

import asyncio
import sys
from collections.abc import Callable

import msgspec

from callwright.diagnose import check_report
from callwright.diagnose.check_endpoint import (
    ADVICE_BY_FATAL_STATUS,
    ProbedEndpoint,
    describe_error,
)
from callwright.diagnose.check_evaluation import Evaluation, evaluate_response
from callwright.diagnose.check_probes import ARGUMENT_DELTAS, ROWS, ContractRow, Probe, build_probes
from callwright.diagnose.check_report import CheckReport, Evidence
from callwright.diagnose.protocol_errors import DecodedResponse
from callwright.diagnose.terminal import create_console, print_error, print_rows
from callwright.errors import CallwrightError, PolicyViolation

_EXIT_BROKEN = 1
_EXIT_COULD_NOT_PROBE = 2
_MAX_EVIDENCE_BYTES = 64 * 1024


def run_check(
    url: str,
    api: str | None,
    model: str | None,
    key_env: str | None,
    max_tokens: int,
    timeout: int,
    as_json: bool,
) -> int:
    """Print the report, and return the exit code."""
    try:
        endpoint = ProbedEndpoint(url, api, key_env, timeout)
        report = asyncio.run(_probe_endpoint(endpoint, model, max_tokens, as_json))
    except CallwrightError as error:
        if as_json:
            fields = {"rows": [], "error": error.message, "exit_code": _EXIT_COULD_NOT_PROBE}
            _print_json(msgspec.json.encode(fields))
        print_error(f"could not probe. {error.message}")
        return _EXIT_COULD_NOT_PROBE
    if as_json:
        _print_json(check_report.encode_report(report))
    elif report.rows:
        check_report.print_report(report, create_console())
    if report.error:
        outcome = "stopped early" if report.rows else "could not probe"
        print_error(f"{outcome}. {report.error}")
    return report.exit_code


def _print_json(encoded: bytes) -> None:
    sys.stdout.buffer.write(msgspec.json.format(encoded) + b"\n")


async def _probe_endpoint(
    endpoint: ProbedEndpoint, model: str | None, max_tokens: int, as_json: bool
) -> CheckReport:
    try:
        model = model or await endpoint.fetch_first_model()
        probes = build_probes(endpoint.dialect.name, model, max_tokens)
        console = create_console(stderr=as_json)
        console.print(f"Sending {len(probes)} requests, for at most {max_tokens} tokens each.")
        key_source = f"from {endpoint.key_env}" if endpoint.key_env else "none"
        print_rows(console, [("to", endpoint.url), ("model", model), ("key", key_source)], 5)
        with check_report.show_progress(create_console(stderr=True), len(probes)) as on_probe:
            responses, evidence = await _send_probes(endpoint, probes, on_probe)
    finally:
        await endpoint.close()
    return _build_report(endpoint, model, responses, evidence)


async def _send_probes(
    endpoint: ProbedEndpoint, probes: list[Probe], on_probe: Callable[[Probe], None]
) -> tuple[list[DecodedResponse], dict[ContractRow, list[Evidence]]]:
    responses: list[DecodedResponse] = []
    evidence_by_row: dict[ContractRow, list[Evidence]] = {}
    for probe in probes:
        on_probe(probe)
        response, body = await endpoint.send_request(probe.request)
        responses.append(response)
        if response.error and response.error.status in ADVICE_BY_FATAL_STATUS:
            break
        for evaluation in evaluate_response(probe, response, endpoint.dialect.name):
            evidence = Evidence(evaluation, probe.request.stream, probe.prompt)
            if evaluation.verdict == "broken":
                evidence.request = msgspec.Raw(endpoint.encode_request(probe.request))
                evidence.curl = endpoint.format_curl_command(probe.request)
                evidence.response_body = body[:_MAX_EVIDENCE_BYTES].decode(errors="replace")
            evidence_by_row.setdefault(evaluation.row, []).append(evidence)
    if len(responses) == len(probes) and ARGUMENT_DELTAS not in evidence_by_row:
        evaluation = Evaluation(ARGUMENT_DELTAS, "inconclusive", "no stream had a complete call")
        evidence_by_row[ARGUMENT_DELTAS] = [Evidence(evaluation, True, "(every probe)")]
    return responses, evidence_by_row


def _build_report(
    endpoint: ProbedEndpoint,
    model: str,
    responses: list[DecodedResponse],
    evidence_by_row: dict[ContractRow, list[Evidence]],
) -> CheckReport:
    rows = []
    if any(map(_has_turn, responses)):
        rows = [
            check_report.summarize_row(row, evidence_by_row[row])
            for row in ROWS
            if row in evidence_by_row
        ]
    error = _find_probing_error(responses)
    exit_code = _EXIT_COULD_NOT_PROBE if error else 0
    if any(row.verdict == "broken" for row in rows):
        exit_code = _EXIT_BROKEN
    return CheckReport(
        url=endpoint.url,
        api=endpoint.dialect.name,
        model=model,
        request_count=len(responses),
        rows=rows,
        error=error,
        exit_code=exit_code,
    )


def _has_turn(response: DecodedResponse) -> bool:
    """A policy violation counts, because the endpoint generated a turn and then rejected it."""
    if response.error:
        return response.error.code == PolicyViolation.code
    return bool(response.events)


def _find_probing_error(responses: list[DecodedResponse]) -> str | None:
    """Return why probing stopped early or produced no turn, if it did."""
    first = responses[0]
    last = responses[-1]
    if last.error and last.error.status in ADVICE_BY_FATAL_STATUS:
        return describe_error(last.error)
    if any(map(_has_turn, responses)):
        return None
    if first.error:
        cause = describe_error(first.error)
    else:
        cause = next(iter(first.protocol_errors.values())) + "."
    return f"No response contained a turn. The first error: {cause}"
