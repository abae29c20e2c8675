"""Replay a recorded output through the server's grammar, parser, validator and writer."""

from llguidance import LLMatcher
from msgspec import Struct, field

from callwright.constraints.matcher import create_matcher
from callwright.conversation import Request
from callwright.decoding.generation import GenerationOutput
from callwright.decoding.output_processor import OutputProcessor
from callwright.decoding.preprocessor import PreprocessedRequest, RequestPreprocessor
from callwright.diagnose.explain_inputs import ExplainInputs
from callwright.errors import CallwrightError, PolicyViolation
from callwright.events import Event, Turn
from callwright.formats.catalog import get_end_tokens
from callwright.schema.custom_grammars import get_byte_tokenizer
from callwright.validation.turn_validator import TurnValidator

MAX_CONTINUATIONS = 6
_MAX_CONTINUATION_BYTES = 40


class GrammarResult(Struct):
    is_accepted: bool = field(name="admitted")
    matched_length: int = field(name="characters")
    is_prefix: bool  # All of the output matches, but the grammar requires more.
    expected: list[str]  # The continuations that the grammar allows at `matched_length`.
    may_end: bool


class ReplayedChunk(Struct):
    text: str | None  # None marks the end of the output.
    events: list[Event]


class ClientResponse(Struct):
    status: int
    body: str


class Replay(Struct):
    """The result of each stage for one output."""

    output: str
    grammar_result: GrammarResult | None  # None if the request needs no grammar.
    chunks: list[ReplayedChunk]
    turn: Turn
    violation: PolicyViolation | None
    client_response: ClientResponse


def replay_output(
    inputs: ExplainInputs,
    request: Request,
    preprocessor: RequestPreprocessor,
    preprocessed: PreprocessedRequest,
) -> Replay:
    assert inputs.output is not None
    output = _strip_end_tokens(inputs.output, preprocessor)
    chunks = _parse_chunks(inputs, output, preprocessor, preprocessed)
    turn = Turn.from_events(event for chunk in chunks for event in chunk.events)
    grammar_result = None
    if preprocessed.constraint:
        grammar_result = _match_grammar(preprocessed.constraint.lark(), output)
    violation, client_response = _build_client_response(inputs, request, preprocessed, chunks)
    return Replay(output, grammar_result, chunks, turn, violation, client_response)


def build_error_response(inputs: ExplainInputs, error: CallwrightError) -> ClientResponse:
    return ClientResponse(error.status, inputs.dialect.encode_error(error).decode())


def _strip_end_tokens(output: str, preprocessor: RequestPreprocessor) -> str:
    """Remove the end token as an engine does. Without a tokenizer, try the format's tokens."""
    output = output.removesuffix(preprocessor.model_config.eos_token)
    markup = "".join(preprocessor.format.list_markup())
    for token in (*get_end_tokens(preprocessor.format.name), "</s>"):
        if token not in markup:
            output = output.removesuffix(token)
    return output


def _parse_chunks(
    inputs: ExplainInputs,
    output: str,
    preprocessor: RequestPreprocessor,
    preprocessed: PreprocessedRequest,
) -> list[ReplayedChunk]:
    output_processor = OutputProcessor(preprocessor, preprocessed, 0, [])
    chunk_size = inputs.chunk_size or len(output) or 1
    chunks = []
    for start in range(0, len(output), chunk_size):
        text = output[start : start + chunk_size]
        chunks.append(
            ReplayedChunk(text, output_processor.process_output(GenerationOutput([text], 0)))
        )
        if output_processor.is_finished:
            return chunks
    last_output = GenerationOutput([], 0, "length" if inputs.is_truncated else "end")
    chunks.append(ReplayedChunk(None, output_processor.process_output(last_output)))
    return chunks


def _build_client_response(
    inputs: ExplainInputs,
    request: Request,
    preprocessed: PreprocessedRequest,
    chunks: list[ReplayedChunk],
) -> tuple[PolicyViolation | None, ClientResponse]:
    validator = TurnValidator(preprocessed.plan)
    writer = inputs.dialect.create_response_writer(request, request.model)
    events: list[Event] = []
    try:
        for chunk in chunks:
            events += validator.validate_events(chunk.events)
    except PolicyViolation as violation:
        if request.stream and events:  # The status was sent with the first event.
            body = writer.write_events(events) + writer.write_error(violation)
            return violation, ClientResponse(200, body.decode())
        return violation, build_error_response(inputs, violation)
    body = writer.write_events(events) if request.stream else writer.write_body(events)
    return None, ClientResponse(200, body.decode())


def _match_grammar(grammar: str, text: str) -> GrammarResult:
    """Match `text` in llguidance, with one token for each byte."""
    initial_matcher = create_matcher(get_byte_tokenizer(), grammar)
    matcher = initial_matcher.deep_copy()
    data = text.encode()
    byte_count = matcher.try_consume_tokens(list(data))
    matched_text = data[:byte_count].decode(errors="ignore")
    if len(matched_text.encode()) < byte_count:  # It stopped inside a multi-byte character.
        matcher = initial_matcher
        matcher.consume_tokens(list(matched_text.encode()))
    is_fully_matched = matched_text == text
    may_end = matcher.is_accepting()
    is_accepted = is_fully_matched and may_end
    return GrammarResult(
        is_accepted=is_accepted,
        matched_length=len(matched_text),
        is_prefix=is_fully_matched and not may_end,
        expected=[] if is_accepted else _list_continuations(matcher),
        may_end=may_end,
    )


def _list_continuations(matcher: LLMatcher) -> list[str]:
    """List the allowed texts, or only their first characters if there are many."""
    first_bytes = _list_allowed_bytes(matcher)
    if len(first_bytes) > MAX_CONTINUATIONS:
        return [chr(byte) for byte in first_bytes if byte < 128]
    return [_follow_forced_bytes(matcher.deep_copy(), byte) for byte in first_bytes]


def _follow_forced_bytes(matcher: LLMatcher, first_byte: int) -> str:
    continuation = bytearray()
    allowed_bytes = [first_byte]
    while len(allowed_bytes) == 1 and len(continuation) < _MAX_CONTINUATION_BYTES:
        matcher.consume_token(allowed_bytes[0])
        continuation.append(allowed_bytes[0])
        allowed_bytes = [] if matcher.is_accepting() else _list_allowed_bytes(matcher)
    return continuation.decode(errors="replace")


def _list_allowed_bytes(matcher: LLMatcher) -> list[int]:
    if matcher.is_stopped():
        return []
    biases = matcher.compute_logit_bias()[: get_byte_tokenizer().eos_token]
    return [byte for byte, bias in enumerate(biases) if bias]
