"""A startup test that an engine applies grammars, since engines ignore unknown fields."""

from msgspec.structs import replace

from callwright.conversation import Message, Request, ResponseFormat, SamplingParams, Text
from callwright.decoding.generation import GenerationRequest
from callwright.decoding.preprocessor import RequestPreprocessor
from callwright.engines.protocol import Engine
from callwright.errors import BackendError, EngineUnavailableError, SetupError

_SENTINEL = "zq7kx3"  # A model generates this only if a grammar forces it.
_PROBE_REQUEST = Request(messages=[Message("user", [Text("Say hello.")])])
_PROBE_SAMPLING = SamplingParams(max_tokens=48, temperature=0)


async def needs_two_stages(engine: Engine, preprocessor: RequestPreprocessor) -> bool:
    """Return whether the engine applies a grammar only after reasoning has ended.

    Raise a SetupError if it never applies one.
    """
    probe = _GrammarProbe(engine, preprocessor)
    output_format = preprocessor.format
    block = output_format.reasoning[0] if output_format.reasoning else None
    start_tag = block.open if block and not probe.prompt.in_reasoning else ""
    try:
        is_always_applied = await probe.is_applied_after("")
        if is_always_applied and start_tag:
            is_always_applied = await probe.is_applied_after(start_tag)
        if is_always_applied:
            return False
        if block and await probe.is_applied_after(
            start_tag + block.close + output_format.message_start
        ):
            return True
    except BackendError as error:
        if error.status in (503, 504):
            message = f"The engine became unavailable during the grammar probe: {error}"
            raise EngineUnavailableError(message) from error
        raise SetupError(f"The engine rejected a test grammar: {error}") from error
    raise SetupError(
        f"The engine does not apply the test grammar, which allowed only {_SENTINEL!r}; the "
        f"model generated {probe.last_output[:60]!r}. The engine's version may be too old, its "
        "structured outputs may be disabled, or its reasoning parser may be for another model."
    )


class _GrammarProbe:
    """Sends requests whose grammar allows only the sentinel."""

    def __init__(self, engine: Engine, preprocessor: RequestPreprocessor) -> None:
        self._engine = engine
        self._preprocessor = preprocessor
        self.last_output = ""
        plan, self.prompt = preprocessor.render_prompt(_PROBE_REQUEST)
        # The format is added after rendering, so that the prompt does not reveal the sentinel.
        response_format = ResponseFormat({"const": _SENTINEL}, strict=True)
        policy = replace(plan.policy, response_format=response_format)
        self._constraint = preprocessor.build_constraint(
            policy, in_reasoning=False, may_reason=False
        )

    async def is_applied_after(self, markup: str) -> bool:
        """Return whether the engine applies the grammar to a prompt that ends in `markup`."""
        segments = [*self.prompt.segments, *self._preprocessor.split_markup(markup)]
        request = GenerationRequest(
            prompt=await self._engine.encode_prompt(segments),
            constraint=self._constraint,
            sampling=_PROBE_SAMPLING,
            end_tokens=self._preprocessor.end_tokens,
        )
        self.last_output = ""
        async with self._engine.generate_tokens(request) as outputs:
            async for output in outputs:
                self.last_output += "".join(
                    text for text in output.segments if isinstance(text, str)
                )
                if _SENTINEL in self.last_output:
                    return True
        return False
