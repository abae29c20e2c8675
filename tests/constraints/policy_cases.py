"""For any format, the outputs that each tool policy must accept or reject."""

import json
import random
import re
import zlib
from dataclasses import dataclass, field

from callwright.constraints import constrain
from callwright.conversation import ToolChoice
from callwright.events import RepairType, Turn
from callwright.formats import Format
from callwright.formats.catalog import FORMATS
from callwright.formats.codecs import Marked, Nested, Tagged
from callwright.formats.markup import fill_slots, split_tags
from callwright.parsing import Parser, parse
from callwright.schema import validator
from tests.constraints.builders import (
    NOW_CALL,
    SCHEMAS,
    TOOLS,
    WRITE_ALL_CALL,
    WRITE_CALL,
    build_call,
    build_object,
)
from tests.constraints.matchers import EOS_TOKEN

RESPONSE_SCHEMA = build_object(["name"], name={"type": "string", "pattern": "^[A-Z][a-z]*$"})
# Some models have special tokens that are only a part of a tag.
_PARTIAL_TAG = r"｜[A-Z]{4}｜|\]<\]minimax\[>\[|<\|plamo:(?:begin|end)_|:plamo\|>"
_COMPLETE_TAG = r"<(?!/?｜[A-Z]|\|plamo|/?(?:function|param|invoke|atem|rfl))[^<>\s{]+>"
_SPECIAL_TOKEN = re.compile(rf"{_PARTIAL_TAG}|{_COMPLETE_TAG}|\[/?[A-Z_]+\]")
_TAG = re.compile(r"(?:\]<\]minimax\[>\[)?<[^<>]+>|\[[A-Z_]+\]")
DAMAGED_CALL = build_call("write", text="x", mode="a")
_CALL_COUNT_RANGES = {"none": (0, 0), "auto": (0, 128), "required": (1, 128)}


def _find_special_tokens(fmt):
    return {token for markup in fmt.list_markup() for token in _SPECIAL_TOKEN.findall(markup)}


SPECIAL_TOKENS = tuple(sorted(set().union(*map(_find_special_tokens, FORMATS.values()))))


def build_vocabulary(fmt):
    """Return the ids of the special tokens in the markup of `fmt`."""
    used_tokens = _find_special_tokens(fmt)
    numbered = enumerate(SPECIAL_TOKENS, start=EOS_TOKEN + 1)
    return {token: token_id for token_id, token in numbered if token in used_tokens}


def encode_text(text, vocabulary):
    """Return the token ids of `text`: special tokens from `vocabulary`, and otherwise bytes."""
    alternatives = "|".join(map(re.escape, sorted(vocabulary, key=len, reverse=True))) or "(?!)"
    tokens = []
    for index, segment in enumerate(re.split(f"({alternatives})", text)):
        tokens += [vocabulary[segment]] if index % 2 else segment.encode()
    return tokens


def decode_tokens(tokens):
    """Return a list with text at the even indexes and special tokens at the odd indexes."""
    segments = [bytearray()]
    for token in tokens:
        if token < EOS_TOKEN:
            segments[-1].append(token)
        else:
            segments += [SPECIAL_TOKENS[token - EOS_TOKEN - 1].encode(), bytearray()]
    return [segment.decode(errors="replace") for segment in segments]


@dataclass
class PolicyCase:
    """One policy for TOOLS, with the outputs that its grammar must accept and reject."""

    fmt: Format
    choice: ToolChoice
    accepted: list
    rejected: list
    options: dict = field(default_factory=dict)  # further arguments of `constrain`
    damaged: list = field(default_factory=list)  # damaged renderings of DAMAGED_CALL

    def build_constraint(self):
        return constrain(self.fmt, TOOLS, self.choice, **self.options)

    def build_specification(self, grammar, vocabulary, sample_count, damaged_count=None):
        """Return the input of `matchers.run_specification`. By default it has all of `damaged`."""
        texts = self.accepted + self.rejected
        fragments = [
            fill_slots(markup, name="write", key="text", any="x", index=0)
            for markup in self.fmt.list_markup()
        ]
        fragments += [token for markup in fragments for token in _SPECIAL_TOKEN.findall(markup)]
        fragments += [*'"""\n\n {}[](),=1é', "write", '"}', '{"name": "now"', "now()", "now"]
        fragments += texts
        seed = zlib.crc32(f"{self.fmt.name} {self.choice}".encode())
        damaged = random.Random(seed).sample(self.damaged, len(self.damaged))[:damaged_count]
        return {
            "grammar": grammar,
            "special_tokens": SPECIAL_TOKENS if vocabulary else (),
            "inputs": [encode_text(text, vocabulary) for text in texts],
            "fragments": [encode_text(text, vocabulary) for text in fragments if text],
            "sample_count": sample_count,
            "candidates": [encode_text(text, vocabulary) for text in damaged],
            "seed": seed,
        }

    def verify_result(self, result, vocabulary):
        """Assert that each listed output has its expected result, and each sample is compliant."""
        texts = self.accepted + self.rejected
        for index, (text, is_accepted) in enumerate(zip(texts, result["accepted"], strict=True)):
            assert is_accepted == (index < len(self.accepted)), (text, self.choice, self.options)
        for tokens in result["samples"]:
            segments = decode_tokens(tokens)
            violation = self._find_violation(segments, vocabulary)
            assert not violation, (violation, "".join(segments), self.choice)
        # A grammar cannot exclude every misspelling, but the parser must not misread what remains.
        for tokens in result["candidates"]:
            segments = decode_tokens(tokens)
            turn = self._parse_segments(segments, vocabulary)
            if not turn.repairs:
                continue  # The damaged text is free text, or another well-formed call.
            calls = [(call.name, json.loads(call.arguments)) for call in turn.calls]
            expected_calls = [(DAMAGED_CALL.name, json.loads(DAMAGED_CALL.arguments))]
            assert calls in ([], expected_calls), ("".join(segments), self.choice)

    def _parse_segments(self, segments, vocabulary, repair=True):
        has_response_format = "response_format" in self.options
        parser = Parser(
            self.fmt,
            TOOLS,
            self.options.get("in_reasoning", False),
            calls="first" if has_response_format else "anywhere",
            tokens=vocabulary,
            repair=repair,
        )
        events = []
        for index, segment in enumerate(segments):
            events += parser.feed_token(segment) if index % 2 else parser.feed(segment)
        return Turn.from_events(events + parser.finish())

    def _find_violation(self, segments, vocabulary):
        has_response_format = "response_format" in self.options
        # Random text resembles damaged markup in more ways than a grammar can exclude.
        turn = self._parse_segments(segments, vocabulary, repair=False)
        if turn.unfinished or turn.malformed:
            return "an unfinished or malformed call"
        if any(repair.type is not RepairType.ESCAPE for repair in turn.repairs):
            return f"repairs: {turn.repairs}"  # Python strings may contain raw line breaks.
        min_calls, max_calls = _CALL_COUNT_RANGES[self.choice.mode]
        if self.choice.is_named or self.options.get("parallel_tool_calls") is False:
            max_calls = 1
        if not min_calls <= len(turn.calls) <= max_calls:
            return f"{len(turn.calls)} calls"
        for call in turn.calls:
            if call.name not in (self.choice.names or SCHEMAS):
                return f"a call to {call.name}"
            if error := validator(SCHEMAS[call.name]).problem(call.arguments):
                return error
        if has_response_format and not turn.calls:
            return validator(RESPONSE_SCHEMA).problem(turn.text)
        if self.choice.mode == "required" and turn.text:
            return "text before a required call"
        return None


def build_policy_cases(fmt, has_special_tokens):
    """Return one case for each row of the contract."""
    render = fmt.render
    one_call = render([WRITE_CALL])
    call_after_reasoning = render([WRITE_CALL], reasoning="I need a < b.")
    content = render(text="Hi, [1] {2} <b>.")
    json_response = render(text='{"name": "Ann"}')
    if fmt.single_call:
        several_calls = render([WRITE_ALL_CALL])
        repeated_calls = []
    else:
        several_calls = render([WRITE_ALL_CALL, NOW_CALL, WRITE_CALL])
        repeated_calls = [render([WRITE_CALL] * 2, reasoning="Hm."), render([WRITE_CALL] * 2)]
    calls_after_content = (
        [] if fmt.frame.is_untagged else [render([NOW_CALL], "One moment.", "Hm.")]
    )
    invalid_calls = [
        render([build_call("erase")]),
        render([build_call("write")]),
        render([build_call("write", text="", mode="b")]),
        render([build_call("write.all", n=121, where={"xs": []})]),
        one_call[: -len(fmt.frame.call_suffix) - 1],
    ]
    quoting_calls = [] if has_special_tokens else _render_calls_quoting_tags(fmt)
    stopped_calls = [one_call + stop for stop in fmt.stops]
    reasoning_tag = fmt.reasoning[0].open
    other_tool_in_reasoning = render([NOW_CALL], reasoning="Hm.").removeprefix(reasoning_tag)
    json_schema = {"schema": RESPONSE_SCHEMA, "strict": True}
    damaged = _render_damaged_calls(fmt)
    repairable_calls = _render_repairable_calls(fmt)
    return [
        PolicyCase(
            fmt,
            ToolChoice("auto"),
            accepted=[
                *(one_call, several_calls, content, json_response),
                *calls_after_content,
                *_render_content_quoting_tags(fmt),
            ],
            rejected=[*invalid_calls, *_render_undeclared_calls(fmt), *repairable_calls],
            damaged=damaged,
        ),
        PolicyCase(
            fmt,
            ToolChoice("required"),
            accepted=[
                one_call,
                several_calls,
                call_after_reasoning,
                *quoting_calls,
                *stopped_calls,
            ],
            rejected=["", content, *calls_after_content, *invalid_calls],
        ),
        PolicyCase(
            fmt,
            ToolChoice("none"),
            accepted=[content, render(text="Hi.", reasoning="Hm.")],
            rejected=[one_call, *calls_after_content, *repairable_calls],
            damaged=damaged,
        ),
        PolicyCase(
            fmt,
            ToolChoice("required", ("write",), is_named=True),
            accepted=[call_after_reasoning.removeprefix(reasoning_tag)],
            rejected=[other_tool_in_reasoning, "Hm.", *repeated_calls[:1]],
            options={"in_reasoning": True},
        ),
        PolicyCase(
            fmt,
            ToolChoice("auto", ("write",)),
            accepted=[one_call, json_response],
            rejected=[content, render([NOW_CALL]), call_after_reasoning, *repeated_calls],
            options={
                "parallel_tool_calls": False,
                "response_format": {"type": "json_schema", "json_schema": json_schema},
                "may_reason": False,
            },
        ),
    ]


def _render_repairable_calls(fmt):
    """Return the calls with a common error that the parser repairs, which a grammar must reject."""
    text = Format("", fmt.frame).render([DAMAGED_CALL])
    marker = fmt.frame.marker
    outputs = []
    if isinstance(fmt.frame.body, Tagged):
        end_tag = fmt.frame.body.close.strip()
        outputs += [text.replace(end_tag, "", 1), "".join(text.rsplit(end_tag, 1))]
    if marker and not fmt.message_start:
        end_tag = "".join(split_tags(fmt.frame.close + fmt.frame.section.close)[-1:])
        envelope = FORMATS["llama3_json"].render([DAMAGED_CALL])
        calls = [f"{marker}\n{envelope}\n{end_tag}"]
        without_marker = text.replace(marker, "", 1).lstrip()
        if without_marker.startswith(("<", "{", "]<")):
            calls.append(without_marker)
        outputs += [prefix + call for call in calls for prefix in ("", "One moment.\n")]
    turns = {output: parse(fmt, TOOLS, output) for output in outputs}
    return [output for output, turn in turns.items() if turn.calls and turn.repairs]


def _render_damaged_calls(fmt):
    """Return calls with missing, repeated or misspelled tags, and calls in other formats."""
    text = Format("", fmt.frame).render([DAMAGED_CALL])
    outputs = [
        FORMATS[name].render([DAMAGED_CALL])
        for name in ("hermes", "qwen3_coder", "llama3_json", "pythonic")
    ]
    for tag in _TAG.finditer(text):
        before, after = text[: tag.start()], text[tag.end() :]
        variants = ("", tag[0] * 2, tag[0][:-1], tag[0][1:], tag[0][:-1] + "/" + tag[0][-1])
        outputs += [before + variant + after for variant in variants]
        outputs += [after, before]
    outputs += [fmt.render(text="One moment.") + "\n" + output for output in outputs]
    return list(dict.fromkeys(outputs))


def _render_content_quoting_tags(fmt):
    """Return content that mentions the start tag of a call."""
    match = re.match(r"\s*(\[\w+\]|<[^<>{]*>)", fmt.frame.section.open + fmt.frame.open)
    if not match:
        return []
    tag = match[1]
    texts = [f"Use `{tag}` for that.", f"A {tag} tag opens it, as {tag}"]
    outputs = [fmt.render(text=text) for text in texts]
    return [output for output in outputs if f"{tag}\n" not in output]  # That would start a call.


def _render_undeclared_calls(fmt):
    """Return calls to an undeclared tool, in each syntax that the parser reads."""
    frames = [frame for frame in fmt.frames if not frame.is_untagged]
    texts = [Format("", frame).render([build_call("erase", a=1)]) for frame in frames]
    texts += [text.replace("\n", " \n\n") for text in texts]
    return [fill_slots(text, any="x") for text in texts]


def _render_calls_quoting_tags(fmt):
    """Return a call whose value contains its end tag, which is possible only if that is text."""
    match fmt.frame.body:
        case Nested() | Marked():
            return []
        case Tagged(close=end_tag):
            pass
        case _:
            end_tag = ""
    text = f"a{end_tag}<b>{fmt.frame.section.open}`{fmt.frame.close}` c{end_tag.strip()}"
    return [fmt.render([build_call("write", text=text)])]
