"""Converts an engine's outputs to events, and applies stop strings and usage accounting."""

from msgspec.structs import replace

from callwright.conversation import generate_call_id
from callwright.decoding.generation import GenerationOutput
from callwright.decoding.preprocessor import PreprocessedRequest, RequestPreprocessor
from callwright.decoding.rejections import describe_rejections
from callwright.decoding.stop_strings import StopStringFilter
from callwright.events import CallStart, Event, Finish, ReasoningDelta, StopReason, TextDelta, Usage

# `cached_tokens` is rounded down to a multiple of this. An exact count would let one client
# recover another client's prompt one token at a time.
CACHE_BLOCK_TOKENS = 128


class OutputProcessor:
    """Processes the outputs of one turn, and appends their unparsed text to `raw_output`."""

    def __init__(
        self,
        preprocessor: RequestPreprocessor,
        preprocessed: PreprocessedRequest,
        input_tokens: int,
        raw_output: list[str],
    ) -> None:
        self.is_finished = False
        self._preprocessor = preprocessor
        self._preprocessed = preprocessed
        self._raw_output = raw_output
        self._parser = preprocessor.create_parser(preprocessed)
        self._token_strings = preprocessor.token_strings
        stop_strings = preprocessed.plan.request.sampling.stop
        self._stop_filter = StopStringFilter(stop_strings) if stop_strings else None
        # This is reported if a stop string ends the turn before the engine's usage arrives.
        self._usage = Usage(input_tokens=input_tokens)
        self._in_reasoning = preprocessed.prompt.in_reasoning
        self._has_call = False
        # These are collected only for an engine that reports rejections.
        self._segments: list[str | int] = []
        self._rejection_offsets: list[int] = []

    def process_output(self, output: GenerationOutput) -> list[Event]:
        """Return the events for `output`. If they end with Finish, `finished` becomes true."""
        if self._preprocessed.relaxed_constraint:
            self._segments += output.segments
            self._rejection_offsets += output.rejection_offsets

        events: list[Event] = []
        for segment in output.segments:
            if isinstance(segment, str):
                events += self._parser.feed(segment)
            else:
                segment = self._token_strings[segment]
                events += self._parser.feed_token(segment)
            self._raw_output.append(segment)

        usage = self._usage
        usage.output_tokens += output.token_count
        if output.cached_tokens:
            usage.cached_tokens = output.cached_tokens
        # An output's tokens count as reasoning if its first event is reasoning. An output without
        # events continues the previous one.
        is_reasoning = type(events[0]) is ReasoningDelta if events else self._in_reasoning
        if is_reasoning:
            usage.reasoning_tokens += output.token_count
        if events:
            self._in_reasoning = type(events[-1]) is ReasoningDelta

        if output.finish_reason:
            events += self._finish_parsing(is_truncated=output.finish_reason == "length")
        stop_string = None
        if self._stop_filter:
            events = self._stop_filter.filter_events(events, is_last=bool(output.finish_reason))
            stop_string = self._stop_filter.matched_string
        for event in events:
            if type(event) is CallStart:
                event.id = generate_call_id()  # The ids that a model generates repeat.
                self._has_call = True

        if stop_string and self._has_call:
            events.append(self._finish_turn("end", output))  # The client must still run the call.
        elif stop_string:
            events.append(self._finish_turn("stop_sequence", output, stop_string))
        elif output.finish_reason:
            events.append(self._finish_turn(output.finish_reason, output))
        return events

    def _finish_parsing(self, is_truncated: bool) -> list[Event]:
        events = self._parser.finish(cut=is_truncated)
        if is_truncated and self._preprocessed.plan.tool_choice.mode == "required":
            # The grammar allows only a call here, so buffered text is an incomplete start tag.
            return [event for event in events if type(event) is not TextDelta]
        return events

    def _finish_turn(
        self, reason: StopReason, output: GenerationOutput, stop_string: str | None = None
    ) -> Finish:
        self.is_finished = True
        if self._rejection_offsets:
            self._preprocessed.plan.adjustments += describe_rejections(
                self._preprocessor, self._preprocessed, self._segments, self._rejection_offsets
            )
        usage = output.usage or self._usage
        cached_tokens = min(usage.cached_tokens, usage.input_tokens)
        usage = replace(
            usage,
            reasoning_tokens=min(self._usage.reasoning_tokens, usage.output_tokens),
            cached_tokens=cached_tokens - cached_tokens % CACHE_BLOCK_TOKENS,
        )
        return Finish(reason, usage, stop_string)
