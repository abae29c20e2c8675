"""Serves a request from an engine: preprocess, tokenize, generate, and process the output."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from functools import partial
from typing import override

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.protocol import Backend, PlanCallback, Transcript, TurnStream
from callwright.backends.self_hosted.probe import needs_two_stages
from callwright.backends.self_hosted.two_stage import TwoStageGeneration
from callwright.conversation import Request
from callwright.decoding.generation import GenerationOutput, GenerationRequest
from callwright.decoding.output_processor import OutputProcessor
from callwright.decoding.preprocessor import PreprocessedRequest, RequestPreprocessor
from callwright.engines.protocol import Engine
from callwright.errors import BackendError
from callwright.events import Event
from callwright.formats import Format
from callwright.limits import DEFAULT_LIMITS, Limits

# `count_tokens` counts past the context length, unless the prompt must have more tokens than
# this, which takes about 4 MiB of text.
_MAX_COUNTED_TOKENS = 131_072

_CONSTRAINT_NOT_APPLIED = Adjustment(
    "tools", AdjustmentAction.VALIDATED, "only checked, as the engine waits for reasoning"
)


class SelfHostedBackend(Backend):
    """Connects the decoding core to an `Engine`. See RequestPreprocessor for the options."""

    def __init__(
        self,
        engine: Engine,
        *,
        format: str | None = None,
        template: str | None = None,
        constrain_auto: bool = True,
        mask_bounds: bool = False,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        if format:
            Format.named(format)  # Reject an unknown name before a model is loaded.
        self.name = ""
        self._engine = engine
        self._constrain_auto = constrain_auto
        self._needs_two_stages = False
        self._create_preprocessor = partial(
            RequestPreprocessor,
            format=format,
            template=template,
            constrain_auto=constrain_auto,
            mask_bounds=mask_bounds,
            limits=limits,
        )

    @override
    async def start(self) -> None:
        model_config = await self._engine.start()
        self._preprocessor = await asyncio.to_thread(self._create_preprocessor, model_config)
        self.name = model_config.name
        if model_config.needs_probe:
            self._needs_two_stages = await needs_two_stages(self._engine, self._preprocessor)

    @override
    async def close(self) -> None:
        await self._engine.close()

    @override
    def get_description(self) -> dict[str, str]:
        model_config = self._preprocessor.model_config
        return {
            **model_config.details,
            "format": self._preprocessor.format.name,
            "context": f"{model_config.context:,} tokens",
        }

    @override
    async def list_model_names(self) -> list[str]:
        return [self.name]

    @override
    async def count_tokens(self, request: Request) -> int:
        render_prompt = self._preprocessor.render_prompt
        _, prompt = await asyncio.to_thread(render_prompt, request, _MAX_COUNTED_TOKENS)
        return len(await self._engine.encode_prompt(prompt.segments))

    @override
    @asynccontextmanager
    async def open_turn(
        self, request: Request, on_plan: PlanCallback | None = None
    ) -> AsyncGenerator[TurnStream]:
        preprocessor = self._preprocessor
        preprocessed = await asyncio.to_thread(
            preprocessor.preprocess_request, request, after_reasoning=self._needs_two_stages
        )
        if on_plan:
            on_plan(preprocessed.plan)
        prompt = preprocessed.prompt
        token_ids = await self._engine.encode_prompt(prompt.segments)
        generation_request = preprocessor.build_generation_request(preprocessed, token_ids)
        transcript = Transcript(
            format=preprocessor.format.name,
            template=prompt.template_source,
            prompt=prompt.text,
            in_reasoning=prompt.in_reasoning,
            output=[],
            constrain_auto=self._constrain_auto,
        )
        processor = OutputProcessor(preprocessor, preprocessed, len(token_ids), transcript.output)
        async with (
            self._generate_tokens(preprocessed, generation_request) as outputs,
            aclosing(_read_events(outputs, processor)) as events,
        ):
            yield TurnStream(preprocessed.plan, events, transcript)

    def _generate_tokens(
        self, preprocessed: PreprocessedRequest, request: GenerationRequest
    ) -> AbstractAsyncContextManager[AsyncIterator[GenerationOutput]]:
        prompt = preprocessed.prompt
        if self._needs_two_stages and request.constraint and not prompt.is_reasoning_closed:
            if not prompt.continues_text:
                generation = TwoStageGeneration(self._engine, self._preprocessor, request, prompt)
                return generation.generate_tokens()
            # A reasoning block cannot be inserted in a prefilled message.
            preprocessed.plan.adjustments.append(_CONSTRAINT_NOT_APPLIED)
        return self._engine.generate_tokens(request)


async def _read_events(
    outputs: AsyncIterator[GenerationOutput], processor: OutputProcessor
) -> AsyncGenerator[list[Event]]:
    async for output in outputs:
        if events := processor.process_output(output):
            yield events
        if processor.is_finished:
            return
    raise BackendError("The engine's stream ended before it gave a finish reason.")
