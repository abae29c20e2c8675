"""Print untrusted text without letting it act as terminal control codes or Rich markup."""

from collections.abc import Iterable

from rich.cells import set_cell_size
from rich.console import Console
from rich.text import Text

from callwright.events import Turn

_MAX_SUMMARIZED_CALLS = 3


def create_console(*, stderr: bool = False) -> Console:
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def print_error(message: str) -> None:
    create_console(stderr=True).print(f"callwright: {escape_controls(message)}", soft_wrap=True)


def escape_controls(text: str, keep: str = "") -> str:
    """Escape unprintable characters, except those in `keep`."""
    unprintable = [char for char in set(text) if not char.isprintable() and char not in keep]
    escapes = {ord(char): repr(char)[1:-1] for char in unprintable}
    return text.translate(escapes)


def truncate_text(text: str, max_length: int = 120) -> str:
    if len(text) <= max_length:
        return text
    return text[: max_length - 1] + "…"


def summarize_message(message: str) -> str:
    return truncate_text(" ".join(message.split()), 300)


def summarize_turn(turn: Turn) -> str:
    """Describe a turn's text and calls on one line."""
    parts = []
    if text := turn.text.strip():
        parts.append(f'the text "{truncate_text(text)}"')
    for call in turn.calls[:_MAX_SUMMARIZED_CALLS]:
        parts.append(f"{truncate_text(call.name)}({truncate_text(call.arguments)})")
    if omitted_calls := turn.calls[_MAX_SUMMARIZED_CALLS:]:
        parts.append(f"and {len(omitted_calls)} more")
    return ", ".join(parts) or "no text and no call"


def print_rows(console: Console, rows: Iterable[tuple[str, str | Text]], label_width: int) -> None:
    """Print each label in a left column, and wrap its text beside it."""
    text_width = max(console.width - label_width - 4, 20)
    separator = "  " if label_width else ""
    for label, value in rows:
        text = Text(escape_controls(value, "\n")) if isinstance(value, str) else value
        for wrapped in text.wrap(console, text_width, overflow="fold"):
            label_cell = (set_cell_size(label, label_width), "dim")
            line = Text.assemble("  ", label_cell, separator, wrapped)
            line.rstrip()
            console.print(line, soft_wrap=True)
            label = ""
