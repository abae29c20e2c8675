"""The constraint of a request, which joins the rules of the turn with those of each schema."""

import functools
import re
from collections.abc import Mapping, Set
from typing import Any, Literal

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.constraints import gbnf, lark
from callwright.constraints.compiled_schemas import (
    SchemaRules,
    SchemaSource,
    compile_schema,
    list_root_objects,
    print_rules,
    resolve_graph,
)
from callwright.constraints.expressions import (
    Expr,
    Grammar,
    Language,
    SpecialTokenTable,
    build_choice,
    build_sequence,
)
from callwright.constraints.json_schema import JSON_CALLS_FORMAT, JsonSchemaPrinter
from callwright.constraints.markup import build_markup_expression, select_format_tokens
from callwright.constraints.printer import Definitions
from callwright.constraints.turn import (
    CALL_FROM_NAME,
    JSON_RESPONSE,
    UNTAGGED_CALL,
    TurnGrammarBuilder,
    TurnGrammarOptions,
)
from callwright.conversation import CustomInput, Schema, Tool
from callwright.errors import RequestError
from callwright.formats.description import Format
from callwright.formats.markup import TOOL_NAME_REGEX, fill_slots
from callwright.limits import Limits
from callwright.policy import ToolPolicy
from callwright.schema import SchemaBudget, SchemaError, check_custom_grammar
from callwright.schema.validation import encode_schema

type ConstraintLanguage = Language | Literal["json_schema"]
type SpecialTokenIds = Mapping[str, int]

_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |[^\W\d][^\s"(]*|.', re.DOTALL)


class Constraint:
    """The outputs that a request allows, printable in each engine's grammar language.

    Create one with `constrain`. In its methods, `vocabulary` maps the text of each special token of
    the model to its id.
    """

    def __init__(
        self,
        fmt: Format,
        policy: ToolPolicy,
        in_reasoning: bool,
        may_reason: bool,
        limits: Limits,
        *,
        mask_bounds: bool = True,
    ) -> None:
        self.fmt = fmt
        self.tools = list(policy.tools)
        self.choice = policy.choice
        self._limits = limits
        self._mask_bounds = mask_bounds
        self._pattern_budget = SchemaBudget(limits, "pattern_bytes")
        self._step_budget = SchemaBudget(limits, "schema_steps")
        self._sources: dict[str | None, SchemaSource] = {}  # by tool name; None is the response
        for tool in policy.callable_tools:
            _check_tool_name(tool)
            self._add_schema(tool.name, tool.parameters, bool(tool.strict), tool.custom)
        response_format = policy.response_format
        if response_format and policy.choice.mode != "required":
            schema = response_format.schema
            if schema is None:
                schema = {"type": "object"}
            self._add_schema(None, schema, bool(response_format.strict))
        is_single_call = not policy.allows_parallel_calls or policy.choice.is_named
        self._max_calls = 1 if is_single_call else limits.calls
        self._turn_policy = TurnGrammarOptions(
            policy.choice.mode,
            1 if fmt.single_call else self._max_calls,
            in_reasoning,
            may_reason,
            None in self._sources,
        )

    def _add_schema(
        self, tool_name: str | None, schema: Schema, strict: bool, custom: CustomInput | None = None
    ) -> None:
        try:
            if custom:
                self._pattern_budget.add_cost(check_custom_grammar(custom))
            source = SchemaSource(
                encode_schema(schema), strict, custom, is_response=tool_name is None
            )
            # Satisfiability depends on the bounds, whether or not they are masked.
            graph = resolve_graph(source, self._limits)
            if graph.bound_counts and not self._mask_bounds:
                source = source._replace(mask_bounds=False)
                graph = resolve_graph(source, self._limits)
            self._pattern_budget.add_cost(graph.pattern_bytes)
            self._step_budget.add_cost(graph.steps)
        except SchemaError as error:
            raise _to_request_error(error, tool_name) from None
        self._sources[tool_name] = source

    def lark(self, vocabulary: SpecialTokenIds | None = None) -> str:
        """Return the grammar for llguidance."""
        return self._print_grammar("lark", select_format_tokens(self.fmt, vocabulary))

    def gbnf(self, vocabulary: SpecialTokenIds | None = None) -> str:
        """Return the grammar for llama.cpp. Without `vocabulary`, xgrammar reads it too."""
        return self._print_grammar("gbnf", select_format_tokens(self.fmt, vocabulary))

    def structural_tag(self) -> dict[str, Any]:
        """Return the structural tag for xgrammar.

        The tag contains a grammar, because xgrammar's JSON Schema formats ignore some keywords.
        """
        grammar = self._print_grammar("structural_tag", ())
        return {"type": "structural_tag", "format": {"type": "grammar", "grammar": grammar}}

    def json_schema(self) -> tuple[Schema, Format]:
        """Return a JSON Schema for the complete output, and the format that parses that output."""
        call_schemas = []
        definitions: dict[str, Schema] = {}
        for printer, call_schema in self._print_call_schemas().values():
            call_schemas.append(call_schema)
            definitions |= printer.definitions
        schema = {
            "type": "array",
            "items": call_schemas[0] if len(call_schemas) == 1 else {"anyOf": call_schemas},
            "minItems": 1,
            "maxItems": self._max_calls,
        }
        if definitions:
            schema["$defs"] = definitions
        return schema, JSON_CALLS_FORMAT

    def unenforced(
        self, language: ConstraintLanguage, vocabulary: SpecialTokenIds | None = None
    ) -> list[str]:
        """Return the keywords that `language` does not enforce, such as "tool search: contains"."""
        adjustments = self.list_unenforced_keywords(language, vocabulary)
        return [str(adjustment) for adjustment in adjustments]

    def list_unenforced_keywords(
        self, language: ConstraintLanguage, vocabulary: SpecialTokenIds | None = None
    ) -> list[Adjustment]:
        """Return what `unenforced` returns, as adjustments."""
        adjustments = []
        for tool_name, keywords in self._find_unenforced(language, vocabulary).items():
            if keywords:
                field = _get_field_name(tool_name)
                detail = ", ".join(sorted(keywords))
                adjustments.append(Adjustment(field, AdjustmentAction.VALIDATED, detail))
        return adjustments

    def list_masked_bounds(
        self, language: ConstraintLanguage, vocabulary: SpecialTokenIds | None = None
    ) -> list[Adjustment]:
        """Return the bounds that `language` masks, such as "tool transfer: masked maximum".

        Masking such a bound can change a generated value. Empty if `mask_bounds` is false.
        """
        if not self._mask_bounds:
            return []
        adjustments = []
        for tool_name, unenforced in self._find_unenforced(language, vocabulary).items():
            graph = resolve_graph(self._sources[tool_name], self._limits)
            # A keyword that occurs more than once can be both masked and unenforced.
            masked = [
                keyword
                for keyword, count in sorted(graph.bound_counts.items())
                if count > 1 or keyword not in unenforced
            ]
            if masked:
                field = _get_field_name(tool_name)
                detail = "masked " + ", ".join(masked)
                adjustments.append(Adjustment(field, AdjustmentAction.MASKED, detail))
        return adjustments

    def _find_unenforced(
        self, language: ConstraintLanguage, vocabulary: SpecialTokenIds | None
    ) -> Mapping[str | None, Set[str]]:
        if language == "json_schema":
            printed = self._print_call_schemas()
            return {name: printer.unenforced for name, (printer, _) in printed.items()}
        compiled = self._compile_schemas(language, select_format_tokens(self.fmt, vocabulary))
        return {name: rules.unenforced for name, rules in compiled.items()}

    def _print_call_schemas(self) -> dict[str, tuple[JsonSchemaPrinter, Schema]]:
        if self.choice.mode != "required":
            raise RequestError(
                "JSON Schema cannot make a call optional: tool_choice must be 'required' or name "
                f"a tool; received {self.choice.mode!r}.",
                param="tool_choice",
            )
        printed = {}
        for index, (tool_name, source) in enumerate(self._sources.items()):
            assert tool_name is not None  # A required call excludes the response schema.
            graph = resolve_graph(source, self._limits)
            printer = JsonSchemaPrinter(graph, f"tool{index}_")
            if source.custom and source.custom.syntax != "text":
                printer.unenforced.add(source.custom.syntax)
            call_schema = printer.build_call_schema(tool_name, list_root_objects(graph))
            printed[tool_name] = (printer, call_schema)
        return printed

    def _compile_schemas(
        self, language: Language, tokens: SpecialTokenTable
    ) -> dict[str | None, SchemaRules]:
        compiled = {}
        for tool_name, source in self._sources.items():
            try:
                compiled[tool_name] = compile_schema(
                    source, self.fmt, language, tokens, self._limits
                )
            except SchemaError as error:
                raise _to_request_error(error, tool_name) from None
        return compiled

    def _print_grammar(self, language: Language, tokens: SpecialTokenTable) -> str:
        """Print the rules of the turn, and define the rules for the tools that they refer to."""
        frame = self.fmt.frame
        grammar = Grammar(language, tokens)
        definitions = dict(_print_turn_rules(self.fmt, self._turn_policy, language, tokens))
        markup_from_name = "".join(frame.call_prefix.partition("{name}")[1:])
        calls_from_name: list[Expr] = []
        untagged_calls: list[Expr] = []
        for tool_name, rules in self._compile_schemas(language, tokens).items():
            definitions |= rules.definitions
            if tool_name is None:
                grammar.define_rule(JSON_RESPONSE, rules.entry)
                continue
            calls_from_name.append(
                build_sequence(
                    build_markup_expression(markup_from_name, tokens, name=tool_name), rules.entry
                )
            )
            if frame.is_untagged:
                head = fill_slots(
                    frame.section.open + frame.call_prefix, name=tool_name, index=0, ordinal=1
                )
                # If a JSON response can start here too, both must split into the same lexemes.
                lexemes = _JSON_LEXEME.findall(head) if None in self._sources else [head]
                untagged_calls.append(build_sequence(*lexemes, rules.entry))
        if calls_from_name:
            grammar.define_rule(CALL_FROM_NAME, build_choice(*calls_from_name))
        if untagged_calls:
            grammar.define_rule(UNTAGGED_CALL, build_choice(*untagged_calls))
        definitions |= print_rules(grammar)
        return "\n".join(definitions.values()) + "\n"


@functools.lru_cache(maxsize=128)
def _print_turn_rules(
    fmt: Format, policy: TurnGrammarOptions, language: Language, tokens: SpecialTokenTable
) -> Definitions:
    grammar = Grammar(language, tokens)
    body = TurnGrammarBuilder(fmt, policy, grammar).build_start_rule()
    start_rule = lark.START_RULE if grammar.is_lark else gbnf.START_RULE
    grammar.rules = {start_rule: body} | grammar.rules
    return print_rules(grammar)


def _get_field_name(tool_name: str | None) -> str:
    return f"tool {tool_name}" if tool_name else "response_format"


def _to_request_error(error: SchemaError, tool_name: str | None) -> RequestError:
    if tool_name is None:
        message = f"The schema of response_format, {error.message}."
        return RequestError(message, param="response_format")
    return RequestError(f"The schema of tool {tool_name!r}, {error.message}.", param="tools")


def _check_tool_name(tool: Tool) -> None:
    if not re.fullmatch(TOOL_NAME_REGEX, tool.name):
        raise RequestError(
            "A tool name must have at most 256 letters, digits and characters of _.:/@+-, and "
            f"start with none of .:/@+-; received {tool.name!r}.",
            param="tools",
        )
