"""`callwright explain`: replay one turn through each layer, from its policy to its response."""

from msgspec import Struct

from callwright.conversation import Request
from callwright.decoding.preprocessor import RequestPreprocessor
from callwright.diagnose.explain_inputs import ExplainInputs
from callwright.diagnose.policy_summary import (
    PolicySummary,
    summarize_decoding_policy,
    summarize_hosted_policy,
)
from callwright.diagnose.protocol_errors import DecodedResponse, decode_response
from callwright.diagnose.replay import ClientResponse, Replay, build_error_response, replay_output
from callwright.diagnose.root_cause import Verdict, find_root_cause, find_trace_root_cause
from callwright.errors import RequestError
from callwright.policy import plan_hosted_request


class Explanation(Struct):
    """The verdict, and the result of each layer that the inputs allowed to run."""

    verdict: Verdict
    policy: PolicySummary | None = None
    replay: Replay | None = None
    expected_response: ClientResponse | None = None
    received_response: DecodedResponse | None = None


def build_explanation(inputs: ExplainInputs) -> Explanation:
    try:
        request = inputs.dialect.decode_request(inputs.request_body)
        if inputs.preprocessor is None:
            return _explain_hosted_turn(inputs, request)
        return _explain_decoded_turn(inputs, request, inputs.preprocessor)
    except RequestError as error:
        verdict = Verdict("request", [error.message, "It is rejected before generation."])
        return Explanation(verdict, expected_response=build_error_response(inputs, error))


def _explain_hosted_turn(inputs: ExplainInputs, request: Request) -> Explanation:
    trace = inputs.trace
    assert trace
    verdict = find_trace_root_cause(trace)
    if trace.error and not trace.violation:  # No back end accepted the request.
        return Explanation(verdict)
    plan = plan_hosted_request(request, inputs.dialect.name)
    return Explanation(verdict, summarize_hosted_policy(plan, trace.list_adjustments()))


def _explain_decoded_turn(
    inputs: ExplainInputs, request: Request, preprocessor: RequestPreprocessor
) -> Explanation:
    trace = inputs.trace
    preprocessed = preprocessor.preprocess_request(request)
    if trace and trace.prompt and trace.template == preprocessed.prompt.template_source:
        policy = summarize_decoding_policy(preprocessed, trace.list_adjustments())
        policy.prompt = trace.prompt
    else:
        policy = summarize_decoding_policy(preprocessed, [])
    if inputs.output is None:
        if trace:
            return Explanation(find_trace_root_cause(trace), policy)
        advice = "The request is valid. Add OUTPUT, the model's raw output, to replay the turn."
        return Explanation(Verdict(None, [advice]), policy)
    replay = replay_output(inputs, request, preprocessor, preprocessed)
    response = None
    if inputs.response_body is not None:
        streamed = not inputs.response_body.lstrip().startswith(b"{")
        response = decode_response(inputs.dialect, request, inputs.response_body, streamed)
    verdict = find_root_cause(inputs, preprocessor.format, preprocessed, replay, response)
    has_reasoning_end = any(
        block.close in replay.turn.text for block in preprocessor.format.reasoning
    )
    if has_reasoning_end and not inputs.has_template:
        verdict.reasons.append(
            "The text has a reasoning end tag without a start tag. "
            "If the prompt ends in the start tag, add --in-reasoning."
        )
    return Explanation(verdict, policy, replay, replay.client_response, response)
