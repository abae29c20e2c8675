"""The report of `callwright explain`, as JSON and on a terminal."""

from collections.abc import Iterator
from typing import Any

import msgspec
from rich.text import Text

from callwright.diagnose.explain import Explanation
from callwright.diagnose.explain_inputs import ExplainInputs
from callwright.diagnose.policy_summary import PolicySummary
from callwright.diagnose.replay import (
    MAX_CONTINUATIONS,
    ClientResponse,
    GrammarResult,
    Replay,
    ReplayedChunk,
)
from callwright.diagnose.root_cause import Verdict
from callwright.diagnose.terminal import (
    create_console,
    escape_controls,
    print_rows,
    summarize_turn,
    truncate_text,
)
from callwright.events import CallStart, Event, Finish, MalformedCall, Repair, Turn

type ReportRows = Iterator[tuple[str, str | Text]]

_LAYER_LABELS = {
    "request": "the request",
    "model": "the model",
    "constraint": "the constraint",
    "parser": "the parser",
    "serving": "the serving layer",
}
# Without --full, a response's ids, counts and echoed settings are omitted.
_PRINTED_FIELDS = {
    *("type", "choices", "status", "output", "content", "stop_reason", "error"),
    *("delta", "item", "content_block", "arguments"),
}
_CONTEXT_LENGTH = 26  # The characters printed on each side of a grammar mismatch.
_MAX_LISTED_CHARACTERS = 40


class _Verbatim(str):
    """Text that is printed with no margin or wrapping, so that it can be copied."""


def encode_report(inputs: ExplainInputs, explanation: Explanation) -> bytes:
    fields: dict[str, Any] = {
        "dialect": inputs.dialect.name,
        "format": inputs.preprocessor.format.name if inputs.preprocessor else None,
        "policy": explanation.policy,
    }
    if replay := explanation.replay:
        attributes = ("text", "reasoning", "calls", "unfinished", "malformed", "repairs")
        fields["grammar"] = replay.grammar_result
        fields["parser"] = {name: getattr(replay.turn, name) for name in attributes}
        if inputs.chunk_size:
            fields["chunks"] = [
                (chunk.text, [_describe_event(event) for event in chunk.events])
                for chunk in replay.chunks
            ]
    fields["client"] = explanation.expected_response
    fields["verdict"] = explanation.verdict
    return msgspec.json.format(msgspec.json.encode(fields))


class ExplanationPrinter:
    """Prints one numbered section per layer. Unless `full` is set, long texts are abridged."""

    def __init__(self, full: bool) -> None:
        self._console = create_console()
        self._full = full
        self._section_count = 0

    def print_report(self, inputs: ExplainInputs, explanation: Explanation) -> None:
        subject = "traced turn" if inputs.trace else "request"
        format_suffix = (
            f", in the {inputs.preprocessor.format.name} format" if inputs.preprocessor else ""
        )
        self._console.print(f"A {subject} to /v1{inputs.dialect.path}{format_suffix}.")
        if explanation.policy:
            rows = self._format_policy(explanation.policy, inputs.has_template)
            self._print_section("What the policy became", rows)
        if replay := explanation.replay:
            self._print_section(
                "Whether the grammar accepts the output", _format_grammar_result(replay)
            )
            self._print_section("How the parser reads it", self._format_turn(replay.turn))
            if inputs.chunk_size:
                self._console.print()
                label_width = min(inputs.chunk_size + 8, 28)
                print_rows(self._console, _format_chunks(replay.chunks, label_width), label_width)
        if explanation.expected_response:
            rows = self._format_response(explanation, explanation.expected_response)
            self._print_section("What the client would receive", rows)
        self._print_verdict(explanation.verdict)

    def _print_verdict(self, verdict: Verdict) -> None:
        if verdict.layer:
            self._console.print(Text(f"\nAt fault: {_LAYER_LABELS[verdict.layer]}", "bold red"))
        else:
            self._console.print(Text("\nNo fault found", "bold green"))
        rows = [("", escape_controls(truncate_text(reason, 600))) for reason in verdict.reasons]
        print_rows(self._console, rows, 0)

    def _print_section(self, title: str, rows: ReportRows) -> None:
        self._section_count += 1
        self._console.print(Text(f"\n{self._section_count}. {title}", "bold"))
        for label, text in rows:
            if isinstance(text, _Verbatim):
                print_rows(self._console, [(label, "")], 10)
                print(escape_controls(text, "\n\t"), file=self._console.file)
            else:
                print_rows(self._console, [(label, text)], 10)

    def _format_excerpt(
        self, text: str, head_count: int = 4, tail_count: int = 2, width: int = 198
    ) -> str | Text:
        text = text.rstrip("\n")
        if self._full:
            return _Verbatim(text)
        lines = text.split("\n")
        omitted_count = len(lines) - head_count - tail_count
        if omitted_count > 1:
            lines = lines[:head_count] + lines[-tail_count:]
        excerpt = [Text(escape_controls(truncate_text(line, width))) for line in lines]
        if omitted_count > 1:
            excerpt.insert(head_count, Text(f"… {omitted_count} more lines (--full)", "dim"))
        return Text("\n").join(excerpt)

    def _format_policy(self, policy: PolicySummary, has_template: bool) -> ReportRows:
        for label, entries in (
            ("enforced", policy.enforced),
            ("carried", policy.forwarded),
            ("checked", policy.validated),
            ("dropped", policy.dropped),
        ):
            yield label, "\n".join(map(escape_controls, entries)) or "nothing"
        if policy.prompt is None:
            return
        yield "", ""
        if not has_template:
            yield "", Text("(a placeholder: --model or --template shows the real prompt)", "dim")
        yield "prompt", self._format_excerpt(policy.prompt, 4, 5)
        yield "", ""
        if policy.grammar:
            yield "grammar", self._format_excerpt(policy.grammar, 3, 2, width=66)
        else:
            yield "grammar", "none is needed"

    def _format_turn(self, turn: Turn) -> ReportRows:
        if turn.reasoning:
            yield "reasoning", self._format_excerpt(turn.reasoning, 2, 1)
        if turn.text:
            yield "text", self._format_excerpt(turn.text)
        for call in turn.calls:
            yield "call", self._format_excerpt(f"{call.name}({call.arguments})")
        for repair in dict.fromkeys(turn.repairs):
            yield "repaired", _describe_repair(repair)
        for malformed in turn.malformed:
            yield "malformed", self._format_excerpt(f"{malformed.reason}:\n{malformed.raw}")
        if turn.unfinished:
            name = turn.unfinished.name or "a call "
            yield "unfinished", self._format_excerpt(f"{name}({turn.unfinished.arguments}")
        if not (turn.calls or turn.malformed or turn.unfinished):
            yield "calls", "none"

    def _format_response(self, explanation: Explanation, response: ClientResponse) -> ReportRows:
        body = response.body
        is_stream = not body.startswith("{")
        status = str(response.status)
        if is_stream:
            status += ", as a stream"
            if explanation.replay and explanation.replay.violation:
                status += " that ends in an error"
        yield "status", status
        if not self._full:
            body = _summarize_body(body)
        elif not is_stream:
            body = msgspec.json.format(body, indent=2)
        yield "body", self._format_excerpt(body, 2, 4, width=600)
        if received := explanation.received_response:
            summary = received.error.message if received.error else summarize_turn(received.turn)
            yield "it got", summary


def _summarize_body(body: str) -> str:
    data_lines = [line for line in body.split("\n") if line.startswith("data: {")]
    lines = []
    for payload in data_lines or [body]:
        fields = msgspec.json.decode(payload.removeprefix("data: "), type=dict[str, msgspec.Raw])
        printed = {
            name: value
            for name, value in fields.items()
            if name in _PRINTED_FIELDS and bytes(value) != b"null"
        }
        lines.append(msgspec.json.format(msgspec.json.encode(printed), indent=0).decode())
    return "\n".join(lines)


def _format_grammar_result(replay: Replay) -> ReportRows:
    result = replay.grammar_result
    output = replay.output
    if result is None:
        yield "yes", "there is no grammar, so the model may generate any text"
        return
    if result.is_accepted:
        yield "yes", f"all {len(output):,} characters"
        return
    index = result.matched_length
    if result.is_prefix:
        yield "no", f"it matches all {index:,} characters, but the output cannot end there"
    else:
        line = output.count("\n", 0, index) + 1
        column = index - output.rfind("\n", 0, index)
        yield "no", f"it stops at line {line}, column {column}, after {index:,} characters"
    before = escape_controls(output[max(0, index - 2 * _CONTEXT_LENGTH) : index])
    if len(before) > _CONTEXT_LENGTH:
        before = "…" + before[-_CONTEXT_LENGTH:]
    after = escape_controls(output[index : index + 2 * _CONTEXT_LENGTH])
    yield "output", Text(before) + Text(truncate_text(after, _CONTEXT_LENGTH), "red")
    yield "", Text(" " * Text(before).cell_len + "^", "bold red")
    yield "expected", _describe_expected(result)


def _describe_expected(result: GrammarResult) -> str:
    if len(result.expected) > _MAX_LISTED_CHARACTERS:
        return "other text"
    if len(result.expected) > MAX_CONTINUATIONS:
        options = [f"one of `{escape_controls(''.join(result.expected))}`"]
    else:
        options = [f"`{escape_controls(text)}`" for text in result.expected]
    if result.may_end:
        options.append("the end of the turn")
    return " or ".join(options)


def _format_chunks(chunks: list[ReplayedChunk], label_width: int) -> ReportRows:
    for chunk in chunks:
        label = "(the end)"
        if chunk.text is not None:
            label = truncate_text(f"`{escape_controls(chunk.text)}`", label_width)
        yield label, "\n".join(map(_describe_event, chunk.events)) or Text("·", "dim")


def _describe_repair(repair: Repair) -> str:
    return f"{repair.type} ({escape_controls(repair.detail)})"


def _describe_event(event: Event) -> str:
    type_name = type(event).__name__
    if isinstance(event, CallStart):
        return f"{type_name} {escape_controls(event.name)}"
    if isinstance(event, Finish | MalformedCall):
        return f"{type_name}: {escape_controls(event.reason)}"
    if isinstance(event, Repair):
        return f"{type_name}: {_describe_repair(event)}"
    if hasattr(event, "text"):
        return f"{type_name} `{escape_controls(event.text)}`"
    return type_name
