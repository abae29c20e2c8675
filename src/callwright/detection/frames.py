"""Derive a Frame and its argument codec from the way that a template renders the probe calls."""

import json
import re
from typing import NamedTuple

from msgspec.structs import replace

from callwright.detection import probes
from callwright.detection.alignment import TAG, find_common_prefix, find_common_suffix
from callwright.detection.blocks import DerivedBlocks
from callwright.detection.probes import STRING_ARGUMENTS, FormatProber, ProbeCalls
from callwright.formats.codecs import (
    Codec,
    Envelope,
    Json,
    Marked,
    Nested,
    Python,
    Tagged,
    TypeNames,
)
from callwright.formats.description import CDATA_BLOCK, Block, Frame

_KEY_A, _KEY_B = STRING_ARGUMENTS.keys()
_VALUE_A, _VALUE_B = STRING_ARGUMENTS.values()
_PYTHON_ARGUMENTS = re.compile(
    rf"""\({_KEY_A} ?= ?(["']){_VALUE_A}\1, ?{_KEY_B} ?= ?\1{_VALUE_B}\1\)"""
)
_MARKED_ARGUMENTS = re.compile(rf"\{{{_KEY_A}: ?(\S+){_VALUE_A}\1, ?{_KEY_B}: ?\1{_VALUE_B}\1\}}")
_TAGGED_ARGUMENTS = re.compile(rf"{_KEY_A}(.*?){_VALUE_A}(.*?){_KEY_B}\1{_VALUE_B}", re.DOTALL)
_CALL_NUMBER = re.compile(r"(?<![\w.])[012](?![\w.])")
# Each key is the sequence of call numbers in a turn with one or two calls.
_SLOT_BY_NUMBERS = {"0": "{index}", "01": "{index}", "1": "{ordinal}", "12": "{ordinal}"}
# A shorter end tag is too likely to occur inside a value.
_MIN_END_TAG_LENGTH = 3


class _ArgumentsMatch(NamedTuple):
    """The codec of one call's arguments, and their span in the rendered text."""

    codec: Codec
    start: int
    end: int


def derive_frame(prober: FormatProber, blocks: DerivedBlocks) -> Frame | None:
    """Return None if no codec matches the rendered arguments."""
    calls = probes.TWO_CALLS if prober.supports_parallel_calls else probes.ONE_CALL
    text = _insert_slots(_render_calls(prober, blocks, calls))
    first = _find_arguments(prober, text, 0)
    if not first:
        return None
    if prober.supports_parallel_calls:
        second = _find_arguments(prober, text, first.end)
        if not second:
            return None
        frame = _align_calls(text, first, second)
    else:
        frame = Frame(text[: first.start], first.codec, text[first.end :].rstrip())
    has_start_tag = frame.start_markup.partition("{name}")[0].strip(' \n[{"')
    return replace(frame, is_untagged=not (has_start_tag or blocks.restart))


def _align_calls(text: str, first: _ArgumentsMatch, second: _ArgumentsMatch) -> Frame:
    """Separate the markup that surrounds each call from the markup that surrounds both."""
    prefix = text[: first.start]
    infix = text[first.end : second.start]
    suffix = text[second.end :].rstrip()
    start_tag = find_common_suffix(prefix, infix)
    if not prefix.startswith(" to"):  # The space before Harmony's `to=` is part of the markup.
        start_tag = start_tag.lstrip()
    infix = infix.removesuffix(start_tag)
    end_tag = find_common_prefix(infix, suffix).rstrip()
    section = Block(prefix.removesuffix(start_tag), suffix.removeprefix(end_tag))
    if not (section.open + section.close).strip():
        section = Block()
    return Frame(start_tag, first.codec, end_tag, infix.removeprefix(end_tag), section)


def _render_calls(prober: FormatProber, blocks: DerivedBlocks, calls: ProbeCalls) -> str:
    """Render `calls` without the empty blocks before them or the end of the turn."""
    text = _strip_leading_blocks(prober.render_output(calls), blocks)
    stripped_text = probes.strip_turn_end(text, blocks.turn_end)
    text = text.rstrip()
    if stripped_text != text or not (blocks.turn_end.strip() or blocks.restart):
        return stripped_text
    # A turn with calls may have a different end tag: a final tag that occurs only once.
    tags = list(TAG.finditer(text))
    if tags and tags[-1].end() == len(text) and text.count(tags[-1][0]) == 1:
        return text[: tags[-1].start()]
    return text


def _strip_leading_blocks(text: str, blocks: DerivedBlocks) -> str:
    tags = []
    for block in blocks.reasoning + blocks.content:
        tags += [block.open.strip(), block.close.strip()]
    tags.append(blocks.restart)
    while leading_tags := [tag for tag in tags if tag and text.lstrip().startswith(tag)]:
        text = text.lstrip().removeprefix(leading_tags[0])
    return text


def _insert_slots(text: str) -> str:
    """Replace the probe calls' ids, names and numbers with a Frame's slots."""
    text = re.sub(r"zqcallid\d", "{id}", text)
    text = re.sub(f"{probes.FIRST_TOOL}|{probes.SECOND_TOOL}", "{name}", text)
    numbers = "".join(_CALL_NUMBER.findall(text))
    if slot := _SLOT_BY_NUMBERS.get(numbers):
        return _CALL_NUMBER.sub(slot, text)
    return text


def _find_arguments(prober: FormatProber, text: str, start: int) -> _ArgumentsMatch | None:
    return (
        _find_json_arguments(text, start)
        or _find_literal_arguments(text, start)
        or _find_tagged_arguments(prober, text, start)
    )


def _find_json_arguments(text: str, start: int) -> _ArgumentsMatch | None:
    """Find a JSON object of arguments, or an envelope object with the name and the arguments."""
    envelope_span = None
    for brace in re.compile(r"\{").finditer(text, start):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        if value == STRING_ARGUMENTS:
            if not envelope_span:
                return _ArgumentsMatch(Json(), brace.start(), end)
            envelope_start, envelope_end = envelope_span
            codec = Envelope(text[envelope_start : brace.start()], text[end:envelope_end])
            return _ArgumentsMatch(codec, envelope_start, envelope_end)
        if "{name}" in value.values() and STRING_ARGUMENTS in value.values():
            envelope_span = (brace.start(), end)
    return None


def _find_literal_arguments(text: str, start: int) -> _ArgumentsMatch | None:
    if match := _PYTHON_ARGUMENTS.search(text, start):
        return _ArgumentsMatch(Python(), *match.span())
    if match := _MARKED_ARGUMENTS.search(text, start):
        return _ArgumentsMatch(Marked(match[1]), *match.span())
    return None


def _find_tagged_arguments(prober: FormatProber, text: str, start: int) -> _ArgumentsMatch | None:
    """Find arguments that each have the structure: key_prefix, KEY, key_suffix, VALUE, end_tag."""
    match = _TAGGED_ARGUMENTS.search(text, start)
    if not match:
        return None
    key_suffix, separator = match.groups()
    header = text[start : match.start()].rpartition("{name}")[2]
    key_prefix = _find_key_prefix(prober, header, separator)
    end_tag = separator.removesuffix(key_prefix)
    arguments_start = match.start() - len(key_prefix)

    if _KEY_A in end_tag:  # The key is the element's name, as in `<key>value</key>`.
        nested_codec = Nested(
            key_prefix + "{key}" + key_suffix,
            end_tag.replace(_KEY_A, "{key}"),
            _find_item_element(prober),
        )
        return _ArgumentsMatch(nested_codec, arguments_start, match.end() + len(end_tag))
    if len(end_tag.strip()) < _MIN_END_TAG_LENGTH:
        return None
    key_suffix, type_names = _insert_type_slot(prober, key_suffix)
    uses_cdata = CDATA_BLOCK.open in prober.render_output(probes.SPECIAL_CHARACTER_CALL)
    codec = Tagged(key_prefix + "{key}" + key_suffix, end_tag, type_names, uses_cdata)
    last_end_tag = end_tag if text.startswith(end_tag, match.end()) else end_tag.rstrip()
    return _ArgumentsMatch(codec, arguments_start, match.end() + len(last_end_tag))


def _find_key_prefix(prober: FormatProber, header: str, separator: str) -> str:
    """Return the markup before both keys, excluding what a call without arguments also has.

    `header` precedes the first key, and `separator` precedes the second.
    """
    key_prefix = find_common_suffix(header, separator).lstrip()
    empty_call = prober.render_sample([(probes.FIRST_TOOL, {})])
    if not empty_call:
        return key_prefix
    empty_header = _insert_slots(empty_call.output).rpartition("{name}")[2]
    unique_suffix = header.removeprefix(find_common_prefix(header, empty_header)).lstrip()
    return min(key_prefix, unique_suffix, key=len) or key_prefix


def _find_item_element(prober: FormatProber) -> str:
    """Return the name of the element that contains each item of an array."""
    match = re.search(r"zqkeye.*?(\w+)\W+x\W", prober.render_output(probes.TYPED_CALL), re.DOTALL)
    return match[1] if match else ""


def _insert_type_slot(prober: FormatProber, key_suffix: str) -> tuple[str, TypeNames]:
    """Replace the word in `key_suffix` that varies with the value's type, if there is one."""
    output = prober.render_output(probes.TYPED_CALL)
    for word in re.finditer(r"\w+", key_suffix):
        before = key_suffix[: word.start()]
        after = key_suffix[word.end() :]
        names = re.findall(rf"zqkey[c-f]{re.escape(before)}(\w+){re.escape(after)}", output)
        if len(names) != 4 or word[0] in names:
            continue
        number_name, boolean_name, array_name, object_name = names
        # A template may use one name for every type that is not a string.
        null_name = number_name if number_name == boolean_name else "null"
        type_names = TypeNames(
            word[0], number_name, boolean_name, null_name, array_name, object_name
        )
        return before + "{type}" + after, type_names
    return key_suffix, TypeNames()
