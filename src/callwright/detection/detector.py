"""Select the catalog format that parses a template's output, or else derive a new format."""

import functools
from collections.abc import Iterator

from msgspec.structs import replace

from callwright.detection.alignment import remove_whitespace
from callwright.detection.blocks import DerivedBlocks, derive_blocks
from callwright.detection.frames import derive_frame
from callwright.detection.probes import (
    FIRST_TOOL,
    NAME_AND_INDEX_ID,
    ONE_CALL,
    STRING_ARGUMENTS,
    TWO_CALLS,
    FormatProber,
)
from callwright.detection.verification import FormatVerifier
from callwright.errors import FormatError
from callwright.files import extract_template
from callwright.formats.catalog import FORMATS, get_catalog_format
from callwright.formats.description import Format
from callwright.formats.markup import get_literal_prefix
from callwright.prompt import TemplateError

# Longer text around the calls is an instruction from the template, and not markup.
_MAX_SECTION_MARKUP_LENGTH = 200
_LONG_CALL_ID = "call_" + "0" * 24
_ADVICE = "Specify the format by name (`callwright formats` lists them), or use another template."


@functools.lru_cache(maxsize=16)
def detect_format(template: str) -> Format:
    """Return the format that parses the calls that `template` renders, or raise FormatError.

    `template` is Jinja source, or JSON that has a `chat_template` field.
    """
    try:
        prober = FormatProber(extract_template(template))
    except TemplateError as error:
        raise FormatError(error.message) from None
    blocks = derive_blocks(prober)
    verifier = FormatVerifier(prober, blocks.turn_end)
    sample = prober.render_sample(ONE_CALL)
    if not sample and "tool_calls" in prober.source:
        raise FormatError(f"The chat template fails to render a tool call. {_ADVICE}")
    call_values = (FIRST_TOOL, *STRING_ARGUMENTS.values())
    if not sample or not any(value in sample.output for value in call_values):
        # The template has no call syntax, so the prompt will specify the fallback format.
        return verifier.add_stops(
            _apply_blocks(get_catalog_format("json_list"), blocks, prober.source)
        )
    for candidate in _iter_candidates(prober, blocks):
        if fmt := verifier.verify_format(candidate):
            return fmt
    # A template may render a catalog format inexactly, for example by quoting every value.
    # That affects only the history, because the model generates the format itself.
    lenient_verifier = FormatVerifier(prober, blocks.turn_end, is_strict=False)
    for candidate in _rank_catalog_formats(prober):
        if fmt := lenient_verifier.verify_format(_apply_blocks(candidate, blocks, prober.source)):
            return fmt
    raise FormatError(
        f"The chat template renders tool calls that cannot be parsed without loss. {_ADVICE} "
        f"It renders zq_first(zqkeya='Zqone', zqkeyb='Zqtwo') as {sample.output[:400]!r}."
    )


def _iter_candidates(prober: FormatProber, blocks: DerivedBlocks) -> Iterator[Format]:
    for fmt in _rank_catalog_formats(prober):
        yield _apply_blocks(fmt, blocks, prober.source)
    if derived_format := _derive_format(prober, blocks):
        yield derived_format


def _rank_catalog_formats(prober: FormatProber) -> list[Format]:
    """Return the formats whose start tag the template renders, the most similar first."""
    calls = TWO_CALLS if prober.supports_parallel_calls else ONE_CALL
    output = prober.render_output(calls)
    candidates = []
    for fmt in FORMATS.values():
        for frame in fmt.frames:
            start_tag_words = get_literal_prefix(frame.start_markup).split()
            if "{any}" in frame.start_markup or not all(word in output for word in start_tag_words):
                continue
            if frame == fmt.frame:
                candidates.append(fmt)
            else:
                candidates.append(replace(fmt, frame=frame, alternate_frames=fmt.frames))
    candidates += [
        fmt for fmt in FORMATS.values() if fmt.message_start and fmt.message_start in prober.source
    ]

    def score_similarity(fmt: Format) -> tuple[bool, bool, bool, int]:
        rendered = fmt.render(prober.build_calls(calls)).strip()
        first_call = fmt.render(prober.build_calls(ONE_CALL))
        first_call_prefix = first_call.partition(STRING_ARGUMENTS["zqkeyb"])[0].strip()
        matches_except_whitespace = remove_whitespace(rendered) in remove_whitespace(output)
        is_canonical_frame = fmt.frame == FORMATS[fmt.name].frame
        match_length = len(rendered) if rendered in output else 0
        matches_prefix = first_call_prefix in output
        return matches_except_whitespace, matches_prefix, is_canonical_frame, match_length

    return sorted(candidates, key=score_similarity, reverse=True)


def _derive_format(prober: FormatProber, blocks: DerivedBlocks) -> Format | None:
    frame = derive_frame(prober, blocks)
    if not frame or len(frame.section.open + frame.section.close) >= _MAX_SECTION_MARKUP_LENGTH:
        return None
    fmt = Format("derived", frame, (), blocks.reasoning, blocks.content, blocks.restart)
    sample = prober.render_sample(TWO_CALLS if prober.supports_parallel_calls else ONE_CALL)
    prompt = sample.prompt if sample else ""
    if frame.is_untagged and frame.separator.strip() and prompt.endswith(frame.separator):
        # The separator is a message header, and the generation prompt supplies the first one.
        fmt = replace(fmt, frame=replace(frame, is_untagged=False), message_start=frame.separator)
    if prober.id_pattern == NAME_AND_INDEX_ID:
        return replace(fmt, ids="name_and_index")
    if not prober.render_sample(ONE_CALL, id_pattern=_LONG_CALL_ID):
        return replace(fmt, ids="nine_characters")
    return fmt


def _apply_blocks(fmt: Format, blocks: DerivedBlocks, source: str) -> Format:
    """Adapt `fmt` to a template, since models with one call syntax differ in their other tags."""
    if fmt.message_start:
        return fmt
    markup = source + "".join(block.close for block in blocks.reasoning)
    reasoning = tuple(block for block in fmt.reasoning if block.close in markup)
    if blocks.reasoning:
        derived_end_tag = blocks.reasoning[0].close
        if not any(block.close in derived_end_tag for block in reasoning):
            reasoning = blocks.reasoning + reasoning
    content = tuple(block for block in fmt.content if block.open.strip() in source)
    return replace(fmt, reasoning=reasoning, content=content or blocks.content)
