"""Redaction of an upstream's key, and of the credentials in its URL's userinfo and query."""

import base64
import json
import re
from urllib.parse import unquote, urlsplit

from callwright.errors import REDACTED_KEY

_PUBLIC_PARAMETERS = frozenset({"api-version"})  # Any other query parameter may hold a key.
_MIN_SECRET_LENGTH = 8  # A shorter value may be a placeholder or an ordinary word.


class CredentialRedactor:
    """Finds an upstream's credentials, and redacts them from text that the upstream returns."""

    def __init__(self, url: str, key: str | None) -> None:
        parts = urlsplit(url)
        parameters = _parse_query(parts.query)
        self.has_userinfo = bool(parts.username or parts.password)
        self.has_credentials = bool(key or self.has_userinfo or parameters)

        secrets = {key or "", *(value or name for name, value in parameters)}
        if self.has_userinfo:
            userinfo = unquote(f"{parts.username or ''}:{parts.password or ''}")
            secrets.add(base64.b64encode(userinfo.encode()).decode())  # The Basic token.
            secrets.add(parts.password or parts.username or "")
        secrets = {secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH}
        # A short query value is recognizable after its parameter's name.
        for name, value in parameters:
            if value and value not in secrets:
                secrets.add(f"{name}={value}")
        secrets |= {unquote(secret) for secret in secrets}
        # Longest first, since one secret may contain another.
        self._patterns = list(map(_compile_pattern, sorted(secrets, key=len, reverse=True)))

    def redact_secrets(self, data: bytes) -> bytes:
        for pattern in self._patterns:
            data = pattern.sub(REDACTED_KEY.encode(), data)
        return data


def _parse_query(query: str) -> list[tuple[str, str]]:
    """Return the name and value, still percent-encoded, of each parameter that may be secret."""
    parameters = (parameter.partition("=") for parameter in query.split("&") if parameter)
    return [(name, value) for name, _, value in parameters if name not in _PUBLIC_PARAMETERS]


def _compile_pattern(secret: str) -> re.Pattern[bytes]:
    return re.compile("".join(map(_build_character_pattern, secret)).encode())


def _build_character_pattern(character: str) -> str:
    """Match `character` as it is, or escaped for JSON or percent-encoded, once or twice."""
    if character.isascii() and character.isalnum():
        return character
    escapes = {json.dumps(character)[1:-1], "\\" + character}
    literals = {character, *escapes, *(json.dumps(escape)[1:-1] for escape in escapes)}
    literals.add("\\" * 3 + character)  # An optional escape, such as `\/`, applied twice.
    if character in "+ ":  # These are equivalent in a query.
        literals |= {"+", " "}
    percent_encoded = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode())
    unicode_escape = rf"\\{{1,2}}u{ord(character):04x}"
    alternatives = [percent_encoded, unicode_escape, *map(re.escape, sorted(literals))]
    return f"(?i:{'|'.join(alternatives)})"
