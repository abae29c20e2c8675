"""Normalizes the `content` lists and the `reasoning_details` of compatible servers."""

from typing import Any

from callwright.conversation import Json

_STREAMED_DETAIL_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


def split_content_parts(parts: list[Any]) -> tuple[str, str]:
    """Return the reasoning and the text of a `content` list. Mistral sends `thinking` parts."""
    thinking = [part.get("thinking") for part in parts if type(part) is dict]
    return "".join(map(_join_text, thinking)), _join_text(parts)


def _join_text(value: Any) -> str:
    if type(value) is not list:
        return value if type(value) is str else ""
    texts = [part.get("text") for part in value if type(part) is dict]
    return "".join([text for text in texts if type(text) is str])


def merge_reasoning_details(fragments: list[Json]) -> list[Json]:
    """Join the streamed fragments of each detail, because its signature covers its whole text."""
    groups: list[list[Json]] = []
    for fragment in fragments:
        if groups and _continues_detail(groups[-1][-1], fragment):
            groups[-1].append(fragment)
        else:
            groups.append([fragment])
    return [_merge_fragments(group) for group in groups]


def _continues_detail(previous: Json, fragment: Json) -> bool:
    if str(fragment.get("type")) not in _STREAMED_DETAIL_FIELDS:
        return False
    # Without indexes, only its signature shows where a detail ends.
    if previous.get("signature") and fragment.get("index") is None:
        return False
    return all(previous.get(key) == fragment.get(key) for key in ("type", "index"))


def _merge_fragments(fragments: list[Json]) -> Json:
    detail = dict(fragments[0])
    if len(fragments) > 1:
        for fragment in fragments[1:]:
            detail |= {key: value for key, value in fragment.items() if value}
        field = _STREAMED_DETAIL_FIELDS[detail["type"]]
        detail[field] = "".join([_join_text(fragment.get(field)) for fragment in fragments])
    return detail
