"""The constraint inside your own decoding loop, here over llama-cpp-python and llguidance.

    python examples/constrained_decoding.py

The prompt asks for a greeting, and the grammar still makes the model call the tool.
"""

import llama_cpp
import numpy as np
from llguidance import LLMatcher
from llguidance.llamacpp import lltokenizer_from_vocab

from callwright import Format, constrain, parse
from callwright.backends.embedded.models import prepare

PARAMETERS = {
    "type": "object",
    "properties": {"language": {"enum": ["English", "French"]}},
    "required": ["language"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "greet", "parameters": PARAMETERS}}]
PROMPT = "<|im_start|>user\nSay hello in French.<|im_end|>\n<|im_start|>assistant\n"

model_path = prepare("HuggingFaceTB/SmolLM2-135M-Instruct")
model = llama_cpp.Llama(
    str(model_path), logits_all=True, n_threads=1, n_threads_batch=1, verbose=False
)
tokenizer = lltokenizer_from_vocab(llama_cpp.llama_model_get_vocab(model.model))

model_format = Format.named("hermes")
constraint = constrain(model_format, TOOLS, "required", parallel_tool_calls=False, may_reason=False)
# If this format's markers are special tokens in your model, pass lark({marker: token_id, ...}).
matcher = LLMatcher(tokenizer, constraint.lark())

output_tokens = []
model.eval(model.tokenize(PROMPT.encode(), special=True))
while not matcher.is_stopped():
    allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    logits = model.scores[model.n_tokens - 1]
    token = int(np.where(allowed, logits, -np.inf).argmax())
    matcher.consume_token(token)
    output_tokens.append(token)
    model.eval([token])

output_text = model.detokenize(output_tokens).decode()
for call in parse(model_format, TOOLS, output_text).calls:
    print(call.name, call.arguments)
