"""The data that an engine reports about its model, receives for a request, and generates."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from callwright.constraints import Constraint
from callwright.conversation import SamplingParams
from callwright.events import Usage

type EngineFinishReason = Literal["end", "length"]


class ModelConfig(Struct, kw_only=True):
    """A model's template, tokens and defaults, and the capabilities of the engine that runs it."""

    name: str
    template: str | None  # The default chat template.
    tool_template: str | None = None  # The `tool_use` template, for requests that have tools.
    missing_template_cause: str = ""  # A sentence that explains why `template` is None, if known.
    context: int  # The context length, in tokens.
    bos_token: str = ""
    eos_token: str = ""
    named_tokens: dict[str, str] = {}  # Other template variables, such as `pad_token`.
    needs_bos: bool = False  # A GGUF file's template may expect the tokenizer to add BOS.
    special_tokens: dict[str, int] = {}  # The id of each control or added token that is markup.
    end_tokens: frozenset[int] = frozenset()  # The ids on which the engine stops by default.
    sampling: SamplingParams = field(default_factory=SamplingParams)  # The model's defaults.
    grammar_syntax: Literal["lark", "gbnf", "structural_tag"] = (
        "lark"  # The engine's grammar syntax.
    )
    # Grammars refer to special tokens by id, so the same string in ordinary tokens is only text.
    matches_token_ids: bool = True
    needs_probe: bool = False  # The engine might ignore a constraint, or apply it late.
    reports_rejections: bool = False  # The engine sets `GenerationOutput.rejection_offsets`.
    details: dict[str, str] = {}  # Settings to display at startup.


class GenerationRequest(Struct, kw_only=True):
    """One request to an engine."""

    prompt: list[int]  # Token ids.
    constraint: Constraint | None
    # The model's defaults are applied, and `max_tokens` fits the context. `stop` is empty,
    # because OutputProcessor matches stop strings.
    sampling: SamplingParams
    end_tokens: frozenset[int]  # The end token ids of both the model and the format.
    cache_salt: str | None = None  # Only requests with equal salts share cached prefixes.
    # `constraint` without enum, const and pattern, for an engine that reports rejections.
    relaxed_constraint: Constraint | None = None


class GenerationOutput(Struct):
    """The output that an engine has generated since its previous one."""

    # Text in complete characters, and special tokens as ids. The end token is omitted.
    segments: list[str | int]
    token_count: int  # The number of tokens that the model generated for this output.
    finish_reason: EngineFinishReason | None = None  # Only the last output has this and `usage`.
    usage: Usage | None = None
    cached_tokens: int = 0  # Set as soon as it is known, since a stop string preempts `usage`.
    # Character offsets in the turn's text at which the request's constraint rejected the most
    # likely token and its relaxed constraint did not.
    rejection_offsets: Sequence[int] = ()
