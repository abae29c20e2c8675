"""Derive the tags around a template's reasoning and content, and the markup that ends a turn."""

import functools
import re
from typing import NamedTuple

from callwright.detection.alignment import (
    TAG,
    find_common_prefix,
    find_common_suffix,
    get_suffix_from_last_tag,
    remove_whitespace,
)
from callwright.detection.probes import ASSISTANT_TEXT, ONE_CALL, REASONING_TEXT, FormatProber
from callwright.formats.catalog import FORMATS
from callwright.formats.description import THINK_BLOCK, Block

_SIMPLE_START_TAG = re.compile(r"([<\[])([^\s/<>\[\]]+)([>\]])")


class DerivedBlocks(NamedTuple):
    """`reasoning`, `content` and `restart` are values for the Format fields of those names."""

    reasoning: tuple[Block, ...]
    content: tuple[Block, ...]
    restart: str
    turn_end: str  # All markup that follows the assistant's text.


def derive_blocks(prober: FormatProber) -> DerivedBlocks:
    text_sample = prober.render_sample(text=ASSISTANT_TEXT)
    text_output = text_sample.output if text_sample else ""
    text_prefix, _, turn_end = text_output.partition(ASSISTANT_TEXT)
    if not turn_end.strip():  # Some templates render the end tag only before another turn.
        end_tag = TAG.search(_render_past_turn_end(prober))
        turn_end = end_tag[0] if end_tag else ""

    reasoning_turn = _render_reasoning_turn(prober)
    if reasoning_turn and text_sample:
        return _derive_from_reasoning_turn(prober, reasoning_turn, turn_end)
    reasoning = _derive_reasoning_from_prompts(prober)
    content = (Block(text_prefix.lstrip()),) if text_prefix.strip() and not reasoning else ()
    return DerivedBlocks(reasoning, content, "", turn_end)


def _render_past_turn_end(prober: FormatProber) -> str:
    return prober.render_past_turn().partition(ASSISTANT_TEXT)[2]


def _render_reasoning_turn(prober: FormatProber) -> str | None:
    """Return a turn that contains its reasoning, preferably one with text instead of calls."""
    for calls, text in (((), ASSISTANT_TEXT), (ONE_CALL, "")):
        for _, turn in prober.render_turns(calls, text, REASONING_TEXT):
            if REASONING_TEXT in turn:
                return turn
    return None


def _derive_from_reasoning_turn(
    prober: FormatProber, reasoning_turn: str, turn_end: str
) -> DerivedBlocks:
    """Align `reasoning_turn` with turns that have only text. Its structure is:

    header, start_tag, REASONING_TEXT, end_tag, restart, content_tag, ASSISTANT_TEXT, turn_end
    """
    prefix, _, suffix = reasoning_turn.partition(REASONING_TEXT)
    text_turns = [turn for _, turn in prober.render_turns(text=ASSISTANT_TEXT)]
    text_turns.append(prober.render_past_turn())
    text_prefixes = [
        turn.partition(ASSISTANT_TEXT)[0] for turn in text_turns if find_common_prefix(turn, prefix)
    ]
    header = _find_header(prober, prefix, text_prefixes)
    start_tag = prefix[len(header) :].lstrip("\n") or _find_prompt_start_tag(prober, prefix, suffix)
    restart = get_suffix_from_last_tag(header)
    end_tag = _find_reasoning_end(suffix, restart)

    content_tags = [text_prefix[len(header) :].lstrip("\n") for text_prefix in text_prefixes]
    content_tag = min(content_tags, key=len, default="")
    is_empty_reasoning = remove_whitespace(end_tag) in remove_whitespace(content_tag)
    if is_empty_reasoning or not content_tag.strip():
        content_tag = ""
    end_tag = end_tag.removesuffix(content_tag)

    # A turn consists of several messages only if the header's last tag repeats after `end_tag`.
    repeats_header = end_tag.endswith(restart) and end_tag.strip() != restart.strip()
    if not repeats_header or start_tag.endswith(restart):
        restart = ""
    end_tag = end_tag.removesuffix(restart)

    reasoning: tuple[Block, ...] = ()
    if start_tag.strip() and end_tag.strip():
        reasoning = (Block(start_tag, end_tag.strip()),)
    if not content_tag:
        return DerivedBlocks(reasoning, (), restart, turn_end)
    if restart and turn_end.startswith(end_tag):  # Every message has the same end tag.
        content_block = Block(content_tag, end_tag)
        return DerivedBlocks(reasoning, (content_block,), restart, turn_end.removeprefix(end_tag))
    # The part of `turn_end` that does not follow calls is the content block's end tag.
    common_end = find_common_suffix(turn_end, prober.render_output(ONE_CALL)) or turn_end
    content_block = Block(content_tag, turn_end.removesuffix(common_end))
    return DerivedBlocks(reasoning, (content_block,), restart, common_end)


def _find_header(prober: FormatProber, reasoning_prefix: str, text_prefixes: list[str]) -> str:
    """Return the text that starts every assistant turn."""
    header = functools.reduce(find_common_prefix, text_prefixes, reasoning_prefix)
    for prompt in prober.render_generation_prompts():
        if header.startswith(prompt) and not TAG.search(header, len(prompt)):
            return prompt
    return header


def _find_prompt_start_tag(prober: FormatProber, prefix: str, suffix: str) -> str:
    """Find a reasoning start tag that is only in the generation prompt, or else in every turn."""
    for prompt in prober.render_generation_prompts():
        start_tag = prompt.removeprefix(prefix).strip()
        if prompt.startswith(prefix) and start_tag not in suffix:
            return start_tag
    return get_suffix_from_last_tag(prefix)


def _find_reasoning_end(suffix: str, restart: str) -> str:
    """Return the markup in `suffix` between the reasoning and the text or calls."""
    if ASSISTANT_TEXT in suffix:
        return suffix.partition(ASSISTANT_TEXT)[0]
    # This template renders reasoning only before calls.
    first_tag = TAG.search(suffix)
    end_tag = suffix[: first_tag.end()] if first_tag else ""
    if suffix.startswith(end_tag + restart):
        return end_tag + restart
    return end_tag


def _derive_reasoning_from_prompts(prober: FormatProber) -> tuple[Block, ...]:
    """Find the reasoning blocks of a template that never renders a message's reasoning."""
    prompts = prober.render_generation_prompts()
    if block := _find_toggled_block(prober, prompts) or _find_opened_block(prober, prompts):
        return (block,)
    blocks = []
    for fmt in FORMATS.values():
        if fmt.message_start:
            continue
        for block in fmt.reasoning:
            if block.close in prober.source and (
                block == THINK_BLOCK or block.open in prober.source
            ):
                blocks.append(block)
    return tuple(dict.fromkeys(blocks))


def _find_toggled_block(prober: FormatProber, prompts: list[str]) -> Block | None:
    """A prompt may end in the end tag if thinking is disabled, and in the start tag if enabled."""
    if len(prompts) < 2:
        return None
    end_tag = get_suffix_from_last_tag(prompts[-2]).strip()
    start_tag = get_suffix_from_last_tag(prompts[-1]).strip()
    if start_tag == end_tag or not (TAG.fullmatch(start_tag) and TAG.fullmatch(end_tag)):
        return None
    return Block(start_tag, end_tag) if prober.is_reasoning_end_tag(end_tag) else None


def _find_opened_block(prober: FormatProber, prompts: list[str]) -> Block | None:
    """Find a prompt's last start tag, if the template has an end tag that does not end a turn."""
    for prompt in prompts:
        start_tags = _SIMPLE_START_TAG.findall(prompt)
        if not start_tags:
            continue
        left_bracket, name, right_bracket = start_tags[-1]
        end_tag = f"{left_bracket}/{name}{right_bracket}"
        if end_tag in prober.source and end_tag not in _render_past_turn_end(prober):
            return Block(left_bracket + name + right_bracket, end_tag)
    return None
