"""Print each model directory's templates and special tokens. Runs in the peers' Python."""

import json
import sys

from transformers import PreTrainedTokenizerFast


def load_directory(directory):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
    templates = [tokenizer.get_chat_template(tools=tools) for tools in (None, [{}])]
    return [*templates, tokenizer.special_tokens_map]


json.dump([load_directory(directory) for directory in sys.argv[1:]], sys.stdout)
