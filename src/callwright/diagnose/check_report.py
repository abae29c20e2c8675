"""The report of `callwright check`, as JSON and on a terminal."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Raw, Struct, json
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from callwright.diagnose.check_evaluation import Evaluation, RowVerdict
from callwright.diagnose.check_probes import ContractRow, Probe
from callwright.diagnose.terminal import escape_controls, print_rows

_CAVEAT = "A pass is evidence, not proof: a model may obey what nothing enforces."
_VERDICTS_BY_SEVERITY = ("broken", "refused", "inconclusive", "held")
_STYLES = {"held": "green", "broken": "bold red", "refused": "yellow", "inconclusive": "cyan"}


class Evidence(Struct):
    """One evaluation, with the probe that produced it."""

    evaluation: Evaluation
    stream: bool
    prompt: str
    # These three are set only for a broken row.
    request: Raw | None = None
    response_body: str | None = None
    curl: str | None = None


class RowResult(Struct):
    """One row's verdict overall and for each response mode, with its evidence, worst first."""

    row: str
    guarantee: str
    verdict: RowVerdict
    non_streaming: RowVerdict | None
    streaming: RowVerdict | None
    evidence: list[Evidence]


class CheckReport(Struct, kw_only=True):
    url: str
    api: str
    model: str
    request_count: int
    rows: list[RowResult]
    error: str | None  # Why probing failed or stopped early.
    exit_code: int


def encode_report(report: CheckReport) -> bytes:
    rows = [
        {
            "row": row.row,
            "promise": row.guarantee,
            "verdict": row.verdict,
            "whole": row.non_streaming,
            "streamed": row.streaming,
            "evidence": [_serialize_evidence(item) for item in row.evidence],
        }
        for row in report.rows
    ]
    fields = {
        "url": report.url,
        "api": report.api,
        "model": report.model,
        "requests": report.request_count,
        "rows": rows,
        "error": report.error,
        "exit_code": report.exit_code,
        "caveat": _CAVEAT,
    }
    return json.encode(fields)


def _serialize_evidence(evidence: Evidence) -> dict[str, object]:
    return {
        "verdict": evidence.evaluation.verdict,
        "stream": evidence.stream,
        "asked": evidence.prompt,
        "seen": evidence.evaluation.observation,
        "request": evidence.request,
        "reply": evidence.response_body,
        "curl": evidence.curl,
    }


def summarize_row(row: ContractRow, evidence: list[Evidence]) -> RowResult:
    """A row gets the most severe verdict of its responses."""
    evidence = sorted(
        evidence, key=lambda item: _VERDICTS_BY_SEVERITY.index(item.evaluation.verdict)
    )
    worst_by_stream: dict[bool, RowVerdict] = {}
    for item in evidence:
        worst_by_stream.setdefault(item.stream, item.evaluation.verdict)
    verdict = evidence[0].evaluation.verdict
    return RowResult(
        row.name,
        row.guarantee,
        verdict,
        worst_by_stream.get(False),
        worst_by_stream.get(True),
        evidence,
    )


@contextmanager
def show_progress(console: Console, total: int) -> Iterator[Callable[[Probe], None]]:
    """Yield a callback to call before each probe is sent."""
    columns = (
        BarColumn(30),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with progress:
        task = progress.add_task("", total=total, completed=-1)

        def advance_progress(probe: Probe) -> None:
            mode = "streaming" if probe.request.stream else "non-streaming"
            progress.update(task, advance=1, description=f"{probe.row.name}, {mode}")

        yield advance_progress


def print_report(report: CheckReport, console: Console) -> None:
    for row in report.rows:
        _print_evidence(row, console)
    # The table follows the evidence, so that it stays on the screen.
    console.print("", _build_table(report.rows))
    counts = Counter[str](row.verdict for row in report.rows)
    totals = [
        Text(f"{counts[verdict]} {verdict}", style)
        for verdict, style in _STYLES.items()
        if verdict in counts
    ]
    console.print()
    console.print(Text(", ").join(totals) + f", from {report.request_count} requests.")
    if "refused" in counts:
        console.print("Refused: the endpoint sent an error instead of an invalid turn.")
    if any(item.evaluation.is_truncated for row in report.rows for item in row.evidence):
        console.print("Some responses were truncated. Try a larger --max-tokens.")
    console.print(_CAVEAT)


def _build_table(rows: list[RowResult]) -> Table:
    table = Table("Row", "Promise", "Whole", "Streamed", box=box.SIMPLE_HEAD, show_edge=False)
    table.pad_edge = False
    for row in rows:
        cells = [
            Text(verdict, _STYLES[verdict]) if verdict else Text("-", "dim")
            for verdict in (row.non_streaming, row.streaming)
        ]
        table.add_row(row.row, row.guarantee, *cells)
    return table


def _print_evidence(row: RowResult, console: Console) -> None:
    """Print one example per verdict. For "held", print only an example with an unparsed call."""
    verdicts = dict.fromkeys(filter(None, (row.verdict, row.non_streaming, row.streaming)))
    for verdict in verdicts:
        examples = [item for item in row.evidence if item.evaluation.verdict == verdict]
        if verdict == "held":
            examples = [item for item in examples if item.evaluation.has_unparsed_call]
        if not examples:
            continue
        example = examples[0]
        count = f" ({len(examples)} of {len(row.evidence)} responses)"
        console.print()
        console.print(Text.assemble((f"{row.row}: ", "bold"), (verdict, _STYLES[verdict]), count))
        prompt = f"{example.prompt} (streamed)" if example.stream else example.prompt
        observation = escape_controls(example.evaluation.observation)
        print_rows(console, [("asked", prompt), ("got", observation)], 5)
        if example.curl:
            # Soft wrapping inserts no line breaks, so the command can be copied.
            command = escape_controls(example.curl, "\n")
            console.print(Text(f"  again  {command}", "dim"), soft_wrap=True)
