"""Rename every tag of a template, to simulate a model whose format is not in the catalog."""

import re

_TAG_PREFIX = re.compile(r"(?:</?[|｜]?|\[/?(?=[A-Z_]+\])|｜)[A-Za-z][\w▁]{2,}")
_GEMMA_RENAMES = {'<|"|>': "<|q|>", "<channel|": "<neochannel|", "<|channel": "<|neochannel"}


def build_renames(outputs, argument_keys=()):
    """Prefix each tag name in `outputs` with "neo", except `argument_keys` that serve as tags."""
    tags = set()
    for output in outputs:
        for tag in _TAG_PREFIX.findall(output):
            tags |= {tag, tag.replace("</", "<"), tag.replace("<", "</")}
    renames = {
        tag: re.sub(r"(\W+)", r"\1neo", tag, count=1)
        for tag in sorted(tags)
        if tag.strip("</") not in argument_keys
    }
    return renames | _GEMMA_RENAMES


def rename_in_source(source, renames):
    for old, new in renames.items():
        source = source.replace(old, new)
    return source


def rename_in_output(source, renames):
    """Return a template that applies `renames` to the text that `source` renders."""
    filters = " | ".join(f"replace({old!r}, {new!r})" for old, new in renames.items())
    return f"{{% filter {filters} %}}{source}{{% endfilter %}}"
