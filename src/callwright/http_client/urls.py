"""Parsing of an API's URL, which users give with or without an endpoint's path."""

import re
from urllib.parse import urlsplit

from callwright.dialects import DIALECTS

_URL_PARTS = re.compile(r"(?P<origin>[^/?]*//[^/?]*)(?P<path>[^?]*)(?P<query>.*)", re.DOTALL)


def parse_host(url: str) -> str | None:
    """Return the host of an http:// or https:// URL with a valid port, and None for any other."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.port != 0
    except ValueError:
        return None
    return parts.hostname if is_valid else None


def parse_api_url(url: str) -> tuple[str, str | None]:
    """Return the root of the API's paths, and the dialect whose path `url` ends in, if any.

    A URL without a path gets /v1. The query is kept.
    """
    match = _URL_PARTS.fullmatch(url.strip())
    if not match:
        return url, None  # HttpClient reports the invalid URL.
    origin, path, query = match.groups()
    path = path.rstrip("/")
    for dialect in DIALECTS.values():
        if path.endswith(dialect.path):
            return origin + path.removesuffix(dialect.path) + query, dialect.name
    return origin + (path or "/v1") + query, None
