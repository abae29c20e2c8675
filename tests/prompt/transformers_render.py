"""Render each case on stdin with Transformers (null on failure). Runs in the peers' Python."""

import json
import sys

from transformers.utils.chat_template_utils import render_jinja_template


def render_case(source, messages, tools, variables):
    try:
        rendered, _ = render_jinja_template(
            [messages], tools, chat_template=source, add_generation_prompt=True, **variables
        )
    except Exception:
        return None
    return rendered[0]


json.dump([render_case(*case) for case in json.load(sys.stdin)], sys.stdout)
