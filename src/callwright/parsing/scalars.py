"""Convert numbers and constants from JSON or Python syntax to JSON."""

import re

JSON_CONSTANTS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
# The groups are the fraction and the exponent, so `lastindex` is None for an integer.
JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_DIGITS = r"[0-9]++(?:_[0-9]++)*+"
_PYTHON_DECIMAL = re.compile(
    rf"(?:\+|(-))?(?=\.?[0-9])({_DIGITS})?(?:(\.)({_DIGITS})?)?([eE][+-]?[0-9]+)?"
)
_PYTHON_NON_DECIMAL = re.compile(r"(?ai)[+-]?0(?:x[0-9a-f]{1,64}|o[0-7]{1,64}|b[01]{1,256})")


def convert_scalar(word: str) -> str | None:
    """Return `word` as JSON text, or None if it is not a number or a constant."""
    if word in JSON_CONSTANTS:
        return JSON_CONSTANTS[word]
    if JSON_NUMBER.fullmatch(word):
        return word
    match = _PYTHON_DECIMAL.fullmatch(word)
    if not match:
        return str(int(word, 0)) if _PYTHON_NON_DECIMAL.fullmatch(word) else None
    sign, integer, point, fraction, exponent = (part.replace("_", "") for part in match.groups(""))
    number = sign + (integer.lstrip("0") or "0")
    if point:
        number += point + (fraction or "0")
    return number + exponent
