"""Verify a candidate format by parsing the turns that the template renders."""

import json
from typing import NamedTuple

from msgspec.structs import replace

from callwright.conversation import Text
from callwright.detection import probes
from callwright.detection.alignment import TAG
from callwright.detection.probes import FormatProber, ProbeCalls, RenderedSample
from callwright.events import RepairType
from callwright.formats.description import Format
from callwright.parsing import parse

# Templates often print values in Python's syntax. Any other repair means that the markup differs.
_VALUE_REPAIRS = {RepairType.QUOTES, RepairType.ESCAPE, RepairType.SEPARATOR, RepairType.LITERAL}


class _ExpectedTurn(NamedTuple):
    calls: ProbeCalls = ()
    text: str = ""
    reasoning: str = ""


class FormatVerifier:
    """Checks candidate formats against one template. `turn_end` is the markup that ends a turn.

    Unless `is_strict` is true, the argument values are plain words, and any repair is allowed.
    """

    def __init__(self, prober: FormatProber, turn_end: str, *, is_strict: bool = True) -> None:
        self._turn_end = turn_end.strip()
        self._is_strict = is_strict
        self._generation_prompts = prober.render_generation_prompts()
        self._supports_parallel_calls = prober.supports_parallel_calls
        turns = [_ExpectedTurn(probes.ONE_CALL)]
        if is_strict:
            turns += [
                _ExpectedTurn(probes.TYPED_CALL),
                _ExpectedTurn(probes.SPECIAL_CHARACTER_CALL),
                _ExpectedTurn([(probes.SECOND_TOOL, {})]),
            ]
        if prober.supports_parallel_calls:
            turns.append(_ExpectedTurn(probes.TWO_CALLS))
        turns += [
            _ExpectedTurn(text=probes.ASSISTANT_TEXT),
            _ExpectedTurn(text=probes.ASSISTANT_TEXT, reasoning=probes.REASONING_TEXT),
            _ExpectedTurn(probes.ONE_CALL, reasoning=probes.REASONING_TEXT),
        ]
        self._samples: list[tuple[_ExpectedTurn, RenderedSample]] = []
        for turn in turns:
            if sample := prober.render_sample(*turn):
                self._samples.append((turn, sample))

    def verify_format(self, fmt: Format) -> Format | None:
        """Return `fmt` with the template's stop strings, or None if it misparses any sample."""
        end_tags = []
        for expected, sample in self._samples:
            suffix = self._parse_sample(fmt, expected, sample)
            if suffix is None or (suffix and not TAG.fullmatch(suffix)):
                return None
            if suffix:
                end_tags.append(suffix)
        if not self._supports_parallel_calls:
            fmt = replace(fmt, single_call=True)
        return self.add_stops(fmt, *end_tags)

    def add_stops(self, fmt: Format, *extra_stops: str) -> Format:
        """Add the turn's end tag and `extra_stops`, except markup that `fmt` uses inside a turn."""
        inner_markup = "\n".join(replace(fmt, stops=(), message_start="").list_markup())
        candidates = [self._turn_end]
        for tag in TAG.finditer(self._turn_end):
            if tag[0] not in inner_markup:
                candidates = [self._turn_end[: tag.start()].strip(), tag[0]]
                break
        stops = [
            stop
            for stop in (*candidates, *extra_stops)
            if stop != probes.EOS_TOKEN and stop not in inner_markup
        ]
        return replace(fmt, stops=tuple(dict.fromkeys((*fmt.stops, *stops))))

    def _parse_sample(
        self, fmt: Format, expected: _ExpectedTurn, sample: RenderedSample
    ) -> str | None:
        """Return the extra text after the expected turn, or None if the parsed turn differs."""
        output = probes.strip_turn_end(sample.output, self._turn_end)
        # A rendered turn may lack the reasoning that its prompt opens, or only the start tag.
        prompts = [sample.prompt]
        if expected.reasoning and output.startswith(expected.reasoning):
            prompts += self._generation_prompts
        has_end_tag = any(block.close in output for block in fmt.reasoning)
        in_reasoning = has_end_tag and any(map(fmt.opens_reasoning, prompts))
        turn = parse(fmt, probes.PROBE_TOOLS, output, in_reasoning)

        # The comparison is of JSON text, because `True == 1` and `37 == 37.0` in Python.
        calls = [(call.name, json.loads(call.arguments)) for call in turn.calls]
        if json.dumps(calls, sort_keys=True) != json.dumps(expected.calls, sort_keys=True):
            return None
        if turn.malformed or turn.unfinished or turn.reasoning.strip() != expected.reasoning:
            return None
        if self._is_strict and any(repair.type not in _VALUE_REPAIRS for repair in turn.repairs):
            return None
        if expected.calls and any(type(part) is Text for part in turn.parts[:-1]):
            return None
        text = turn.text.strip()
        if not text.startswith(expected.text):
            return None
        return text.removeprefix(expected.text).strip()
