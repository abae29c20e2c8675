"""Requests to edit a file, made from functions of Python's standard library."""

import importlib
import inspect
import random
import re
from collections import Counter

_SAVE_FILE = {
    "name": "save_file",
    "description": "Replace a file with new content.",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
        "required": ["path", "content"],
    },
}
_TUNING_MODULES = ("ast", "base64", "calendar", "difflib", "gettext", "shutil", "statistics")


def build_request(source):
    name = re.search(r"def (\w+)", source)[1]
    instruction = (
        f"Save util.py again with the function {name} renamed to convert. "
        "The content must be the complete code from above, line for line."
    )
    return {
        "model": "m",
        "temperature": 0,
        "messages": [
            {"role": "user", "content": f"This is util.py:\n\n{source}"},
            {"role": "assistant", "content": "I have read it."},
            {"role": "user", "content": instruction},
        ],
        "tools": [{"type": "function", "function": _SAVE_FILE}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 448,
    }


def build_tuning_edits():
    """Return pairs of a source file and its edited version, for each type of edit."""
    sources = [
        source
        for module in map(importlib.import_module, _TUNING_MODULES)
        for _, function in inspect.getmembers(module, inspect.isfunction)
        if 700 < len(source := inspect.getsource(function)) < 1300 and source.isascii()
    ]
    return {
        "one name changed": [(s, re.sub(r"def \w+", "def convert", s, count=1)) for s in sources],
        "a word changed throughout": [
            (source, _rename_commonest_word(source)) for source in sources
        ],
        "lines dropped and added": [
            (s, _delete_and_insert_lines(s, other_source))
            for s, other_source in _pair_with_next(sources)
        ],
        "all new": _pair_with_next(sources),
    }


def _pair_with_next(sources):
    return list(zip(sources, [*sources[1:], sources[0]], strict=True))


def _rename_commonest_word(source):
    ((word, _),) = Counter(re.findall(r"\w{4,}", source)).most_common(1)
    return re.sub(rf"\b{word}\b", "item", source)


def _delete_and_insert_lines(source, other_source):
    generator = random.Random(source)
    new_lines = other_source.splitlines(keepends=True)
    return "".join(
        generator.choices([line, "", line + generator.choice(new_lines)], [8, 1, 1])[0]
        for line in source.splitlines(keepends=True)
    )
