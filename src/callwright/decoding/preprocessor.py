"""Builds a request's plan, prompt, constraint and parser for one model."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.constraints import Constraint, shown_parameters
from callwright.conversation import (
    Call,
    Part,
    Reasoning,
    Request,
    SamplingParams,
    Text,
    ToolChoice,
    ToolResult,
)
from callwright.decoding.generation import GenerationRequest, ModelConfig
from callwright.decoding.relaxation import relax_policy
from callwright.detection import detect_format
from callwright.errors import ContextOverflow, RequestError, SetupError
from callwright.formats import Format
from callwright.limits import DEFAULT_LIMITS, Limits
from callwright.parsing import Parser
from callwright.policy import RequestPlan, ToolPolicy, plan_self_hosted_request
from callwright.prompt import ChatTemplate, Prompt, PromptRenderer, TemplateError

# No real text averages more. This gives a lower bound on a prompt's token count, with which an
# oversized request is rejected before it is rendered or tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32

_THINKING_BUDGET_DROPPED = Adjustment(
    "thinking", AdjustmentAction.DROPPED, "the budget is not enforced"
)
_STOP_DROPPED = Adjustment(
    "stop", AdjustmentAction.DROPPED, "not applied to a response that must be JSON"
)


class PreprocessedRequest(Struct):
    """A request that needs only tokenization before an engine can run it."""

    plan: RequestPlan
    prompt: Prompt
    constraint: Constraint | None  # None if generation is unconstrained.
    relaxed_constraint: Constraint | None = None  # See `GenerationRequest.relaxed_constraint`.


class RequestPreprocessor:
    """Preprocesses requests for one model.

    `format` overrides the format that is detected from the chat template, and `template` overrides
    both of the model's templates. If `constrain_auto` is false, a request with plain `auto` and no
    strict tool has no constraint. `mask_bounds` puts bounds such as `maximum` in the grammar.
    """

    def __init__(
        self,
        model_config: ModelConfig,
        *,
        format: str | None = None,
        template: str | None = None,
        constrain_auto: bool = True,
        mask_bounds: bool = False,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self.model_config = model_config
        self._constrain_auto = constrain_auto
        self._mask_bounds = mask_bounds
        self._limits = limits

        source = template or model_config.template
        if not source:
            cause = f"{model_config.missing_template_cause} ".lstrip()
            raise SetupError(
                f"No chat template was found for {model_config.name}. {cause}Pass --template FILE."
            )
        tool_source = None if template else model_config.tool_template
        special_tokens = model_config.special_tokens
        try:
            default_template = self._compile_template(source)
            tool_template = self._compile_template(tool_source) if tool_source else None
            self.format = _select_format(format, tool_source or source)
            self._prompter = PromptRenderer(
                default_template,
                self.format,
                special_tokens,
                shown_parameters,
                tool_template=tool_template,
            )
        except TemplateError as error:
            raise SetupError(f"{error.message} (--template FILE replaces it.)") from error

        self.template = tool_template or default_template
        self.token_strings = {token_id: text for text, token_id in special_tokens.items()}
        stop_ids = [special_tokens[stop] for stop in self.format.stops if stop in special_tokens]
        self.end_tokens = model_config.end_tokens.union(stop_ids)
        self._parser_tokens = frozenset(special_tokens if model_config.matches_token_ids else ())

    def preprocess_request(
        self, request: Request, *, after_reasoning: bool = False
    ) -> PreprocessedRequest:
        """Plan the request, and build its prompt and constraint.

        With `after_reasoning`, the constraint describes only the output after the reasoning.
        """
        plan, prompt = self.render_prompt(request)
        if request.thinking.budget is not None and prompt.may_reason and self.format.reasoning:
            plan.adjustments.append(_THINKING_BUDGET_DROPPED)
        if request.response_format and request.sampling.stop:
            # A stop string could only truncate the JSON.
            plan.adjustments.append(_STOP_DROPPED)
            plan.request = plan.request.copy_with(sampling=replace(request.sampling, stop=[]))
        if not self._needs_constraint(plan):
            return PreprocessedRequest(plan, prompt, None)

        in_reasoning = prompt.in_reasoning and not after_reasoning
        may_reason = prompt.may_reason and not after_reasoning
        constraint = self.build_constraint(plan.policy, in_reasoning, may_reason)
        vocabulary = (
            self.model_config.special_tokens if self.model_config.matches_token_ids else None
        )
        plan.adjustments += constraint.list_unenforced_keywords(
            self.model_config.grammar_syntax, vocabulary
        )
        plan.adjustments += constraint.list_masked_bounds(
            self.model_config.grammar_syntax, vocabulary
        )
        relaxed_constraint = self._build_relaxed_constraint(plan, in_reasoning, may_reason)
        return PreprocessedRequest(plan, prompt, constraint, relaxed_constraint)

    def render_prompt(
        self, request: Request, min_token_limit: int = 0
    ) -> tuple[RequestPlan, Prompt]:
        """Plan and render the request.

        Raise ContextOverflow if the prompt must exceed both the context and `min_token_limit`.
        """
        token_limit = max(self.model_config.context, min_token_limit)
        plan = plan_self_hosted_request(request, limits=self._limits)
        messages = plan.request.messages
        character_count = sum(_count_characters(message.parts) for message in messages)
        min_token_count = len(messages) + character_count // _MAX_CHARACTERS_PER_TOKEN
        self._check_length(min_token_count, token_limit)

        prompt = self._prompter.render_prompt(plan.request)
        min_token_count = max(len(prompt.segments), len(prompt.text) // _MAX_CHARACTERS_PER_TOKEN)
        self._check_length(min_token_count, token_limit)
        self._add_missing_bos(prompt)
        plan.adjustments += prompt.adjustments
        return plan, prompt

    def build_constraint(
        self, policy: ToolPolicy, in_reasoning: bool, may_reason: bool
    ) -> Constraint:
        return Constraint(
            self.format,
            policy,
            in_reasoning,
            may_reason,
            self._limits,
            mask_bounds=self._mask_bounds,
        )

    def build_generation_request(
        self, preprocessed: PreprocessedRequest, prompt_token_ids: list[int]
    ) -> GenerationRequest:
        """Raise ContextOverflow if the tokenized prompt leaves no token for the output."""
        plan = preprocessed.plan
        plan.input_token_count = len(prompt_token_ids)
        return GenerationRequest(
            prompt=prompt_token_ids,
            constraint=preprocessed.constraint,
            sampling=self._resolve_sampling(plan, len(prompt_token_ids)),
            end_tokens=self.end_tokens,
            cache_salt=plan.request.cache_salt,
            relaxed_constraint=preprocessed.relaxed_constraint,
        )

    def create_parser(self, preprocessed: PreprocessedRequest) -> Parser:
        """Return a new parser in the state at which the prompt ends."""
        request = preprocessed.plan.request
        calls: Literal["anywhere", "first", "never"] = "anywhere"
        if not request.tools:
            calls = "never"
        elif request.response_format:
            calls = "first"
        # A grammar accepts a damaged call only as text before optional calls. Anywhere else, a near
        # miss of the markup belongs to the text or the value, and a repair would add a call.
        is_call_optional = preprocessed.plan.tool_choice.mode == "auto"
        accepts_damaged_calls = is_call_optional and not request.response_format
        parser = Parser(
            self.format,
            request.tools,
            preprocessed.prompt.in_reasoning,
            calls=calls,
            repair=accepts_damaged_calls or not preprocessed.constraint,
            repair_values=not preprocessed.constraint,
            tokens=self._parser_tokens,
            limits=self._limits,
        )
        if preprocessed.prompt.continues_text:
            self._enter_content(parser)
        return parser

    def split_markup(self, markup: str) -> list[str | int]:
        """Split a format's markup into text and special token ids. Never pass a client's text."""
        return self._prompter.special_tokens.split_prompt(markup)

    def _compile_template(self, source: str) -> ChatTemplate:
        config = self.model_config
        return ChatTemplate(
            source,
            config.bos_token,
            config.eos_token,
            self._limits,
            named_tokens=config.named_tokens,
        )

    def _check_length(self, min_token_count: int, token_limit: int) -> None:
        if min_token_count > token_limit:
            raise ContextOverflow(min_token_count, self.model_config.context, is_lower_bound=True)

    def _add_missing_bos(self, prompt: Prompt) -> None:
        config = self.model_config
        bos_id = config.special_tokens.get(config.bos_token)
        if config.needs_bos and bos_id is not None and bos_id not in prompt.segments[:2]:
            prompt.text = config.bos_token + prompt.text
            prompt.segments = [bos_id, *prompt.segments]

    def _needs_constraint(self, plan: RequestPlan) -> bool:
        if plan.request.response_format:
            return True
        if not plan.request.tools:
            return False
        has_strict_tool = any(tool.strict or tool.custom for tool in plan.callable_tools)
        is_plain_auto = (
            plan.tool_choice == ToolChoice() and plan.allows_parallel_calls and not has_strict_tool
        )
        return self._constrain_auto or not is_plain_auto

    def _build_relaxed_constraint(
        self, plan: RequestPlan, in_reasoning: bool, may_reason: bool
    ) -> Constraint | None:
        if not self.model_config.reports_rejections:
            return None
        policy = relax_policy(plan.policy)
        if policy is None:
            return None
        try:
            return self.build_constraint(policy, in_reasoning, may_reason)
        except RequestError:
            return None  # The client's schemas are valid, so the request must still be served.

    def _resolve_sampling(self, plan: RequestPlan, prompt_token_count: int) -> SamplingParams:
        """Apply the model's defaults, and lower `max_tokens` to the remaining context."""
        requested = plan.request.sampling
        remaining_tokens = self.model_config.context - prompt_token_count
        if remaining_tokens < 1:
            raise ContextOverflow(prompt_token_count, self.model_config.context)
        max_tokens = requested.max_tokens or remaining_tokens
        if max_tokens > remaining_tokens:
            max_tokens = remaining_tokens
            detail = f"lowered to {max_tokens}, the context that is left"
            plan.adjustments.append(Adjustment("max_tokens", AdjustmentAction.REPLACED, detail))

        fields: dict[str, Any] = asdict(self.model_config.sampling)
        fields |= {name: value for name, value in asdict(requested).items() if value is not None}
        fields |= {"max_tokens": max_tokens, "stop": []}
        return SamplingParams(**fields)

    def _enter_content(self, parser: Parser) -> None:
        """Put `parser` inside content, for a prompt that ends in a prefilled assistant message."""
        start_tag = self.format.content[0].open if self.format.content else ""
        # Any character that is not markup begins the content. Its events are discarded.
        for segment in self.split_markup(start_tag + "0"):
            if isinstance(segment, str):
                parser.feed(segment)
            else:
                parser.feed_token(self.token_strings[segment])


def _select_format(format_name: str | None, template_source: str) -> Format:
    if not format_name:
        return detect_format(template_source)
    # The engine removes the real end token, so its string in the output is ordinary text.
    return replace(Format.named(format_name), end_tokens=())


def _count_characters(parts: Sequence[Part]) -> int:
    character_count = 0
    for part in parts:
        character_count += _MAX_CHARACTERS_PER_TOKEN  # Even an empty part costs a token.
        if isinstance(part, Text | Reasoning):
            character_count += len(part.text)
        elif isinstance(part, Call):
            character_count += len(part.arguments)
        elif isinstance(part, ToolResult):
            character_count += _count_characters(part.content)
    return character_count
