"""The threads of a loaded model: one runs the scheduler, and two tokenize and compile grammars."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from cachetools import LRUCache

from callwright.backends.embedded.generation_state import GenerationState, OutputCallback
from callwright.backends.embedded.llama_context import LlamaContext
from callwright.backends.embedded.scheduler import Scheduler
from callwright.backends.embedded.speculative.acceptance_rates import AcceptanceRates
from callwright.backends.embedded.speculative.drafter import Drafter, create_proposers
from callwright.backends.embedded.speculative.latency_model import LatencyModel
from callwright.decoding.generation import GenerationRequest
from callwright.decoding.grammar_matcher import GrammarMatcher
from callwright.errors import ContextOverflow, RequestError

_MAX_TRACKED_SALTS = 64


class InferenceRuntime:
    """Takes ownership of `context`. Its methods may be called from any thread."""

    def __init__(self, context: LlamaContext, max_running_count: int) -> None:
        self.context = context
        latency_model = LatencyModel.measure_context(context)
        self._scheduler = Scheduler(context, latency_model, max_running_count)
        self._grammar_tokenizer = context.vocabulary.create_grammar_tokenizer()
        # Acceptance rates affect latency, which clients can observe, so each salt has its own.
        self._rates_by_salt: LRUCache[bytes, AcceptanceRates] = LRUCache(_MAX_TRACKED_SALTS)
        self._rates_lock = threading.Lock()
        self._executor = ThreadPoolExecutor(2, "callwright-prepare")
        self._inference_thread = threading.Thread(
            target=self._scheduler.run_loop, name="callwright", daemon=True
        )
        self._inference_thread.start()

    def close(self) -> None:
        self._scheduler.request_shutdown()
        self.context.abort_flag.set_flag()
        self._executor.shutdown()
        self._inference_thread.join()
        self.context.close()

    def encode_prompt(self, segments: Sequence[str | int]) -> Future[list[int]]:
        return self._executor.submit(self.context.vocabulary.encode_prompt, segments)

    def prepare_request(
        self, request: GenerationRequest, output_callback: OutputCallback
    ) -> Future[GenerationState]:
        """Validate `request` and compile its grammar. `start_generation` takes the result."""
        return self._executor.submit(self._create_state, request, output_callback)

    def start_generation(self, state: GenerationState) -> None:
        if state.is_finished:  # The grammar forced every token, so no forward pass is needed.
            state.emit_output()
        else:
            self._scheduler.add_request(state)

    def _create_state(
        self, request: GenerationRequest, output_callback: OutputCallback
    ) -> GenerationState:
        context_length = self.context.context_length
        if not request.prompt:
            raise RequestError("The prompt is empty.", param="messages")
        if len(request.prompt) >= context_length:
            raise ContextOverflow(len(request.prompt), context_length)
        matcher = self._create_matcher(request)
        vocabulary = self.context.vocabulary
        salt_digest = _hash_salt(request.cache_salt)
        with self._rates_lock:
            acceptance_rates = self._rates_by_salt.setdefault(salt_digest, AcceptanceRates())
        return GenerationState(
            request,
            matcher=matcher,
            drafter=Drafter(create_proposers(request, vocabulary), vocabulary, acceptance_rates),
            vocabulary=vocabulary,
            context_length=context_length,
            salt_digest=salt_digest,
            output_callback=output_callback,
        )

    def _create_matcher(self, request: GenerationRequest) -> GrammarMatcher | None:
        if not request.constraint:
            return None
        special_tokens = self.context.vocabulary.special_tokens_by_string
        grammar = request.constraint.lark(special_tokens)
        relaxed_grammar = None
        if request.relaxed_constraint:
            # If the relaxed grammar exceeds a limit, only the report of rejections is lost.
            with suppress(RequestError):
                relaxed_grammar = request.relaxed_constraint.lark(special_tokens)
        # The grammars are equal if the keywords occur only in schemas that this turn cannot use.
        if relaxed_grammar == grammar:
            relaxed_grammar = None
        return GrammarMatcher(self._grammar_tokenizer, grammar, request.end_tokens, relaxed_grammar)


def _hash_salt(cache_salt: str | None) -> bytes:
    """Return a digest, so that the cache does not retain a salt of arbitrary size."""
    if cache_salt is None:
        return b""
    return hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()
