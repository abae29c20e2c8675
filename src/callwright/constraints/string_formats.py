"""Regular expressions for the values of JSON Schema's `format` keyword."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_MINUTE}:[0-5]\d(\.\d+)?([Zz]|[+-]{_HOUR_MINUTE})"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LABEL = r"[a-zA-Z\d]+(-+[a-zA-Z\d]+)*"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_EMAIL_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_HEX = r"[\da-fA-F]"
_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION_DATE = r"(\d+D|\d+M(\d+D)?|\d+Y(\d+M(\d+D)?)?)"
_URI = rf"([\w.~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})*"
EXACT_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|{_DURATION_TIME}|{_DURATION_DATE}({_DURATION_TIME})?)",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}
# The additional patterns accept some invalid strings, which the validator rejects.
FORMAT_PATTERNS = EXACT_FORMAT_PATTERNS | {
    "email": rf"{_EMAIL_ATOM}(\.{_EMAIL_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv6": r"[\da-fA-F:.]{2,45}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:{_URI}",
    "uri-reference": _URI,
}
