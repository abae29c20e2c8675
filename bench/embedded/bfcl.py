"""Questions and scoring from the Berkeley Function Calling Leaderboard's wheel (Apache-2.0)."""

import functools
import json
import sys
import types
import zipfile
from collections import defaultdict

from tests.reference import download_package

SETS = ("simple_python", "multiple", "parallel", "irrelevance")
_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def _download_wheel():
    return download_package("bfcl-eval==2026.3.23", "bfcl_eval-2026.3.23-*.whl")


@functools.cache
def _read_json_lines(name):
    with zipfile.ZipFile(_download_wheel()) as wheel:
        return [json.loads(line) for line in wheel.read(f"bfcl_eval/data/{name}").splitlines()]


def _select_evenly(items, count):
    return [items[index * len(items) // count] for index in range(count)]


def load_evaluation_cases(name, count=50):
    """Return `count` evenly spaced cases of the set `name`. Reported figures use only these."""
    return _select_evenly(_read_json_lines(f"BFCL_v4_{name}.json"), count)


def load_tuning_cases(name):
    """Return the other cases, on which drafts and the fallback prompt may be tuned."""
    held_out = load_evaluation_cases(name)
    return [case for case in _read_json_lines(f"BFCL_v4_{name}.json") if case not in held_out]


def build_request(case, **fields):
    """Return a greedy Chat Completions request."""
    tools = [
        {"type": "function", "function": f | {"parameters": _convert_schema(f["parameters"])}}
        for f in case["function"]
    ]
    return {
        "model": "m",
        "messages": case["question"][0],
        "tools": tools,
        "temperature": 0,
    } | fields


def _convert_schema(schema):
    schema = schema | {"type": _TYPES.get(schema["type"], schema["type"])}
    if "properties" in schema:
        schema["properties"] = {key: _convert_schema(s) for key, s in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _convert_schema(schema["items"])
    return schema


def get_set_name(case):
    return case["id"].rpartition("_")[0]


def load_ground_truth(case):
    truths = _read_json_lines(f"possible_answer/BFCL_v4_{get_set_name(case)}.json")
    return next(truth["ground_truth"] for truth in truths if truth["id"] == case["id"])


def is_correct(case, calls):
    """Score `calls`, pairs of a name and JSON arguments, with BFCL's checker."""
    if get_set_name(case) == "irrelevance":
        return not calls
    check, language = _import_checker()
    decoded_calls = [{name: json.loads(arguments)} for name, arguments in calls]
    result = check(
        case["function"], decoded_calls, load_ground_truth(case), language, get_set_name(case), "m"
    )
    return result["valid"]


@functools.cache
def _import_checker():
    # The checker reads one field of MODEL_CONFIG_MAPPING, whose module imports every vendor's SDK.
    model_configs = defaultdict(lambda: types.SimpleNamespace(underscore_to_dot=False))
    module = types.SimpleNamespace(MODEL_CONFIG_MAPPING=model_configs)
    sys.modules["bfcl_eval.constants.model_config"] = module
    sys.path.append(str(_download_wheel()))
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    return ast_checker, Language.PYTHON
