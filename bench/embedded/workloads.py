"""The workloads of the speed benchmark. A trial is a list of concurrent requests."""

import colorsys
import email.utils
import inspect
import urllib.parse

from bench.embedded import bfcl, edits

# Each file is about 300 tokens as a JSON string.
_FILES = [
    (colorsys.rgb_to_hls,),
    (colorsys.hsv_to_rgb, colorsys.rgb_to_yiq),
    (urllib.parse.unquote,),
    (email.utils.make_msgid,),
]
_CHATS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How do I make a good omelette?",
    "Explain what a hash table is.",
]


def _build_chat_request(question):
    messages = [{"role": "user", "content": question}]
    return {"model": "m", "temperature": 0, "messages": messages, "max_tokens": 64}


def build_workloads(load_cases):
    """Return each workload's trials. `load_cases` loads a BFCL set. No request is repeated."""
    simple, multiple, parallel = map(load_cases, bfcl.SETS[:3])

    def build_required_request(case):
        return bfcl.build_request(
            case, tool_choice="required", parallel_tool_calls=False, max_tokens=256
        )

    def build_auto_request(case):
        return bfcl.build_request(case, tool_choice="auto", max_tokens=256)

    required_cases = [
        case for pair in zip(simple[0:50:5], multiple[2:50:5], strict=True) for case in pair
    ]
    auto_cases = simple[31::5] + multiple[::5]  # Drafts were tuned on simple[1:31:5].
    concurrent = list(map(build_required_request, simple[3::5] + multiple[3:30:5]))
    tools = [
        tool
        for case in simple[4::5] + simple[2::5]
        for tool in build_required_request(case)["tools"]
    ]
    tools = list({tool["function"]["name"]: tool for tool in tools}.values())
    return {
        "required": [[build_required_request(case)] for case in required_cases],
        "auto": [[build_auto_request(case)] for case in auto_cases],
        "parallel": [[build_auto_request(case)] for case in parallel[3::5]],
        "edit": [[edits.build_request("\n".join(map(inspect.getsource, file)))] for file in _FILES],
        "four clients": [concurrent[start : start + 4] for start in range(0, len(concurrent), 4)],
        "twenty tools": [
            [build_required_request(case) | {"tools": tools}] for case in simple[4::5]
        ],
        "cold": [[build_required_request(case)] for case in simple[2:50:10]],
        "chat": [[_build_chat_request(question)] for question in _CHATS],
    }
