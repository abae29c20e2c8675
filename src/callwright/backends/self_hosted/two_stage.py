"""Generation in two requests, for engines that apply a grammar only after reasoning has ended."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

from msgspec.structs import replace

from callwright.decoding.generation import GenerationOutput, GenerationRequest
from callwright.decoding.preprocessor import RequestPreprocessor
from callwright.decoding.stop_strings import StopStringFilter
from callwright.engines.protocol import Engine
from callwright.events import Usage
from callwright.prompt import Prompt

type _Outputs = AsyncIterator[GenerationOutput]


class TwoStageGeneration:
    """Generates the reasoning without a constraint, and then the answer with it.

    `request.constraint` describes only the answer. The engine must return text, not token ids.
    """

    def __init__(
        self,
        engine: Engine,
        preprocessor: RequestPreprocessor,
        request: GenerationRequest,
        prompt: Prompt,
    ) -> None:
        self._engine = engine
        self._preprocessor = preprocessor
        self._request = request
        self._may_reason = prompt.may_reason
        output_format = preprocessor.format
        block = prompt.open_reasoning_block or output_format.reasoning[0]
        self._start_tag = "" if prompt.open_reasoning_block else block.open
        self._end_tag = block.close + output_format.message_start
        # A model may go directly from reasoning into a call, which must also be constrained.
        call_start_tag = "" if output_format.message_start else output_format.get_inline_marker()
        self._stop_filter = StopStringFilter([block.close, call_start_tag])
        self._token_ids = list(request.prompt)
        self._usage = Usage(input_tokens=len(request.prompt))

    @asynccontextmanager
    async def generate_tokens(self) -> AsyncGenerator[_Outputs]:
        """Like `Engine.generate_tokens`. The engine has accepted the first request on entry."""
        await self._append_to_prompt(self._preprocessor.split_markup(self._start_tag))
        async with AsyncExitStack() as stack:
            if self._may_reason and self._count_remaining_tokens() > 0:
                request = replace(self._build_request(), constraint=None)
                reasoning = await stack.enter_async_context(self._engine.generate_tokens(request))
                outputs = self._read_both_stages(reasoning, stack)
            else:
                outputs = self._read_answer(await self._begin_answer("", stack))
            async with aclosing(outputs):
                yield outputs

    async def _read_both_stages(
        self, reasoning_outputs: _Outputs, stack: AsyncExitStack
    ) -> AsyncGenerator[GenerationOutput]:
        """`stack` holds the engine request that is in progress."""
        usage = self._usage
        stop_filter = self._stop_filter
        reasoning = ""
        yield GenerationOutput([self._start_tag], 0)
        async for output in reasoning_outputs:
            usage.output_tokens += output.token_count
            cached_tokens = output.usage.cached_tokens if output.usage else output.cached_tokens
            usage.cached_tokens = max(usage.cached_tokens, cached_tokens)
            text = stop_filter.filter_text("".join(map(str, output.segments)))
            if output.finish_reason:
                text += stop_filter.flush_buffer()
            reasoning += text
            yield GenerationOutput([text], output.token_count, cached_tokens=usage.cached_tokens)
            if stop_filter.matched_string or output.finish_reason:
                break
        else:
            return  # The caller reports a stream that ends without a finish reason.
        await stack.aclose()

        if output.finish_reason == "length" and not stop_filter.matched_string:
            yield GenerationOutput([], 0, "length", usage)
            return
        yield GenerationOutput([self._end_tag], 0)
        answer_outputs = await self._begin_answer(reasoning, stack)
        async with aclosing(self._read_answer(answer_outputs)) as outputs:
            async for output in outputs:
                yield output

    async def _begin_answer(self, reasoning: str, stack: AsyncExitStack) -> _Outputs | None:
        """Send the constrained request, or return None if `max_tokens` has been reached."""
        await self._append_to_prompt([reasoning, *self._preprocessor.split_markup(self._end_tag)])
        if self._count_remaining_tokens() <= 0:
            return None
        return await stack.enter_async_context(self._engine.generate_tokens(self._build_request()))

    async def _read_answer(self, outputs: _Outputs | None) -> AsyncGenerator[GenerationOutput]:
        """Replace the engine's usage with the total of both stages."""
        usage = self._usage
        if outputs is None:
            yield GenerationOutput([], 0, "length", usage)
            return
        async for output in outputs:
            if output.usage:
                usage.output_tokens += output.usage.output_tokens
                usage.cached_tokens = min(output.usage.cached_tokens, usage.input_tokens)
                output.usage = usage
            yield output

    async def _append_to_prompt(self, segments: list[str | int]) -> None:
        self._token_ids += await self._engine.encode_prompt(segments)

    def _count_remaining_tokens(self) -> int:
        max_tokens = self._request.sampling.max_tokens
        assert max_tokens is not None
        return len(self._request.prompt) + max_tokens - len(self._token_ids)

    def _build_request(self) -> GenerationRequest:
        sampling = replace(self._request.sampling, max_tokens=self._count_remaining_tokens())
        return replace(self._request, prompt=list(self._token_ids), sampling=sampling)
