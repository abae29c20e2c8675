"""Compiles a corpus of schemas as strict tools in every language, and matches their instances.

    python -m bench.schemas.corpus DIRECTORY [--sample 1000] [--xgrammar PYTHON]

DIRECTORY contains JSON files in the layout of the JSON Schema Test Suite (tests/draft2020-12) or of
JSONSchemaBench (maskbench/data). The exit status is 1 if an engine fails, if the validator accepts
an invalid instance, or if a grammar accepts one although it reports no unenforced keyword.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from callwright.constraints import constrain
from callwright.conversation import Call, Tool
from callwright.errors import RequestError
from callwright.formats import Format
from callwright.limits import DEFAULT_LIMITS
from callwright.parsing import parse
from callwright.schema import validator
from callwright.schema.interpreter import interpret_schema
from callwright.schema.nodes import ANY_VALUE_ID, ArrayNode, ConstantNode, ObjectNode
from callwright.schema.validation import encode_schema
from tests.constraints.matchers import (
    MATCHER_CLASSES,
    GrammarEngineError,
    accepts_tokens,
    run_in_xgrammar,
)

TARGETS = [
    ("lark", "hermes"),
    ("gbnf", "hermes"),
    ("structural_tag", "hermes"),
    ("json_schema", "hermes"),
    *(
        (language, format_name)
        for format_name in ("qwen3_coder", "gemma4", "pythonic", "minimax_m3")
        for language in ("lark", "gbnf")
    ),
]


def iterate_cases(directory, file_count):
    """Yield each case's name, its schema, and its instances with their validity."""
    paths = sorted(directory.glob("*.json"))
    for path in sorted(random.Random(0).sample(paths, min(file_count, len(paths)))):
        content = json.loads(path.read_bytes())
        for index, case in enumerate(content if isinstance(content, list) else [content]):
            instances = [(test["data"], test["valid"]) for test in case.get("tests", [])]
            yield f"{path.name} {index}", *convert_to_arguments(case["schema"], instances)


def convert_to_arguments(schema, instances):
    """Arguments are an object, so wrap a schema for any other value in the property `value`."""
    is_object = isinstance(schema, dict) and schema.get("type", "object") == "object"
    if is_object and all(isinstance(data, dict) for data, is_valid in instances if is_valid):
        return schema, [(data, is_valid) for data, is_valid in instances if isinstance(data, dict)]
    wrapper = {"type": "object", "required": ["value"], "additionalProperties": False}
    if isinstance(schema, dict):
        if "$schema" in schema:
            wrapper["$schema"] = schema["$schema"]
        id_keyword = "id" if "draft-04" in wrapper.get("$schema", "") else "$id"
        schema = {id_keyword: "https://schema.invalid/value"} | schema
    wrapper["properties"] = {"value": schema}
    return wrapper, [({"value": data}, is_valid) for data, is_valid in instances]


def reorder_keys(value, unions, union_id):
    """Return `value` with its keys in the schema's order, which the grammar requires."""
    for node in unions[union_id]:
        if isinstance(node, ArrayNode) and isinstance(value, list):
            item_ids = [*node.prefix_items, *[node.items or ANY_VALUE_ID] * len(value)]
            pairs = zip(value, item_ids, strict=False)
            return [reorder_keys(item, unions, item_id) for item, item_id in pairs]
        if isinstance(node, ObjectNode) and matches_object(value, node, unions):
            value_ids = {prop.key: prop.value for prop in node.properties if prop.key in value}
            additional = node.additional_properties
            for key in value:
                value_ids.setdefault(key, additional[0][1] if additional else ANY_VALUE_ID)
            return {key: reorder_keys(value[key], unions, value_ids[key]) for key in value_ids}
    return value


def matches_object(value, node, unions):
    """Whether `value` has the keys and the constant properties of `node`."""
    if not isinstance(value, dict):
        return False
    for prop in node.properties:
        if prop.key not in value:
            if prop.required:
                return False
            continue
        union = unions[prop.value]
        is_enum = all(isinstance(member, ConstantNode) for member in union)
        if is_enum and all(json.loads(member.json) != value[prop.key] for member in union):
            return False
    declared_keys = {prop.key for prop in node.properties}
    return bool(node.additional_properties) or declared_keys.issuperset(value)


class CorpusRun:
    """Evaluates cases, and counts the outcomes in one row for each target and the validator."""

    def __init__(self, targets, verbose):
        self.rows = defaultdict(Counter)
        self.failure_count = 0
        self._targets = targets
        self._verbose = verbose
        self._xgrammar_queue = []

    def evaluate_case(self, case_name, schema, instances):
        tool = Tool("f", "", schema, strict=True)
        try:
            constrain(Format.named("hermes"), [tool])
        except RequestError as error:
            self._record_outcome("validator", "schema rejected", case_name, error)
            return
        texts = self._evaluate_validator(case_name, schema, instances)
        for language, format_name in self._targets:
            row = f"{language} {format_name}"
            try:
                self._evaluate_target(case_name, tool, texts, language, format_name)
            except RequestError as error:
                self._record_outcome(row, "schema rejected", case_name, error)
            except GrammarEngineError as error:
                self._record_outcome(row, "engine error", case_name, error, is_failure=True)

    def evaluate_xgrammar_queue(self, python):
        results = run_in_xgrammar(python, [entry[0] for entry in self._xgrammar_queue])
        for entry, result in zip(self._xgrammar_queue, results, strict=True):
            _, row, case_name, texts, unenforced = entry
            if error := result.get("error"):
                self._record_outcome(row, "engine error", case_name, error, is_failure=True)
            else:
                self._record_results(row, case_name, texts, result["accepted"], unenforced)

    def _evaluate_validator(self, case_name, schema, instances):
        """Return the JSON and the validity of the instances that are validated correctly."""
        graph = interpret_schema(encode_schema(schema), True, DEFAULT_LIMITS)
        self.rows["validator"]["compiled"] += 1
        texts = []
        for data, is_valid in instances:
            text = json.dumps(reorder_keys(data, graph.unions, graph.root), ensure_ascii=False)
            is_accepted = validator(schema).problem(text) is None
            self.rows["validator"]["valid" if is_valid else "invalid"] += 1
            if is_accepted == is_valid:
                texts.append((text, is_valid))
            else:
                outcome = "invalid accepted" if is_accepted else "valid rejected"
                self._record_outcome("validator", outcome, case_name, text, is_failure=is_accepted)
        return texts

    def _evaluate_target(self, case_name, tool, texts, language, format_name):
        row = f"{language} {format_name}"
        fmt = Format.named(format_name)
        start = time.process_time()
        constraint = constrain(fmt, [tool], "required", False, may_reason=False)
        grammar = getattr(constraint, language)()
        unenforced = constraint.unenforced(language)
        if language == "json_schema":
            outputs = [f'[{{"name": "f", "arguments": {text}}}]' for text, _ in texts]
            accepted = map(validator(grammar[0]).is_valid, outputs)
            self._record_results(row, case_name, texts, accepted, unenforced)
            return
        # An instance counts only if it survives a round trip: 1 and "1" may have the same raw text.
        encodable_texts = []
        inputs = []
        for text, is_valid in texts:
            output = fmt.render([Call("", "f", text)])
            parsed = [json.loads(call.arguments) for call in parse(fmt, [tool], output).calls]
            if parsed == [json.loads(text)]:
                encodable_texts.append((text, is_valid))
                inputs.append(list(output.encode()))
        if language == "structural_tag":
            specification = {"grammar": grammar, "inputs": inputs}
            self._xgrammar_queue.append(
                (specification, row, case_name, encodable_texts, unenforced)
            )
            return
        matcher = MATCHER_CLASSES[language](grammar)
        elapsed_ms = round(1000 * (time.process_time() - start))
        self.rows[row]["slowest ms"] = max(self.rows[row]["slowest ms"], elapsed_ms)
        accepted = [accepts_tokens(matcher, tokens) for tokens in inputs]
        self._record_results(row, case_name, encodable_texts, accepted, unenforced)

    def _record_results(self, row, case_name, texts, accepted, unenforced):
        self.rows[row]["compiled"] += 1
        self.rows[row]["exact"] += not unenforced
        for (text, is_valid), is_accepted in zip(texts, accepted, strict=True):
            self.rows[row]["valid" if is_valid else "invalid"] += 1
            if is_valid == is_accepted:
                continue
            if is_valid:
                self._record_outcome(row, "valid rejected", case_name, text)
            elif unenforced:
                self.rows[row]["invalid accepted as unenforced"] += 1
            else:
                self._record_outcome(row, "invalid accepted", case_name, text, is_failure=True)

    def _record_outcome(self, row, outcome, case_name, detail, *, is_failure=False):
        self.rows[row][outcome] += 1
        self.failure_count += is_failure
        if is_failure or self._verbose:
            print(f"{row}: {outcome}: {case_name}: {str(detail)[:200]}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sample", type=int, default=1000, help="the number of files to sample")
    parser.add_argument("--xgrammar", help="a Python that has xgrammar, for structural tags")
    parser.add_argument("--verbose", action="store_true", help="list rejected schemas and values")
    options = parser.parse_args()
    targets = [target for target in TARGETS if options.xgrammar or target[0] != "structural_tag"]
    run = CorpusRun(targets, options.verbose)
    for case in iterate_cases(options.directory, options.sample):
        run.evaluate_case(*case)
    if options.xgrammar:
        run.evaluate_xgrammar_queue(options.xgrammar)
    for row, counts in run.rows.items():
        summary = ", ".join(f"{outcome} {count}" for outcome, count in sorted(counts.items()))
        print(f"{row:24} {summary}")
    sys.exit(bool(run.failure_count))


if __name__ == "__main__":
    main()
