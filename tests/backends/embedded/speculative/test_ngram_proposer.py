"""Drafts of text that the model copies from the prompt."""

import json

from callwright.backends.embedded.speculative.ngram_proposer import NgramProposer


def propose_text(proposer):
    return b"".join(segment.text for segment in proposer.propose_segments())


def test_prompt_is_matched_inside_a_json_string():
    source = 'def greet():\n    print("héllo")\n    return 1\n'
    proposer = NgramProposer(f"Fix this:\n{source}".encode(), include_json_escaped=True)
    escaped_source = json.dumps(source, ensure_ascii=False).encode()[:-1]
    proposer.append_output(escaped_source[:16])
    assert propose_text(proposer).startswith(escaped_source[16:])


def test_copying_resumes_at_the_position_of_an_edit():
    lines = [f"    total += weight_{index} * {index**2}\n".encode() for index in range(9)]
    proposer = NgramProposer(b"".join(lines), include_json_escaped=False)
    proposer.append_output(lines[0] + lines[1])
    assert propose_text(proposer).startswith(lines[2])
    # After the inserted line, the output's suffix matches the start of every line in the prompt.
    proposer.append_output(b"    check()\n    total += wei")
    assert propose_text(proposer).startswith(b"ght_2 * 4\n")
