"""The `--help` pages."""

import pytest
from typer.testing import CliRunner

from callwright.cli import app


@pytest.mark.parametrize("command", ["", "serve", "pull", "formats", "parse", "check", "explain"])
def test_help_shows_no_type_for_flags(command):
    page = CliRunner().invoke(app, [*command.split(), "--help"]).stdout
    assert "--help" in page
    assert "<bool>" not in page
