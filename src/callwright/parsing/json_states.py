"""A finite automaton that accepts the prefixes of valid JSON, between two brackets.

It also tells how much of a valid prefix a repair could still change: a comma may be a trailing
comma, a closing quote may be an unescaped inner quote, and a backslash may start an invalid escape.
"""

import itertools
import string

_WHITESPACE = " \t\r\n"
_CONTROL_CHARACTERS = "".join(map(chr, range(0x20)))
# More whitespace after a comma or a string is rejected, which bounds the pending text.
_MAX_PENDING_LENGTH = 80


class JsonState:
    """The next state is `transitions.get(character, default)`."""

    __slots__ = ("brackets", "default", "is_in_string", "pending_length", "transitions")

    def __init__(self, brackets: str = "", pending_length: int = 0) -> None:
        self.brackets = brackets  # The brackets that may follow. They have no transition.
        self.pending_length = pending_length  # The number of last characters that may change.
        self.is_in_string = False
        self.transitions: dict[str, JsonState] = {}
        self.default: JsonState = REJECTED

    def add_transition(self, characters: str, state: "JsonState") -> None:
        self.transitions.update(dict.fromkeys(characters, state))


REJECTED = JsonState.__new__(JsonState)  # It is its own default, so it must exist first.
JsonState.__init__(REJECTED)


class ContainerStates:
    """The states inside an object or an array: at its `start`, and `after_value`."""

    def __init__(self, closing_bracket: str) -> None:
        self.closing_bracket = closing_bracket
        self.after_value = _create_whitespace_state(closing_bracket)
        before_value = _create_whitespace_state("{[")
        before_member = before_value
        if closing_bracket == "}":
            before_member = _create_whitespace_state("")
            after_key = _create_whitespace_state("")
            after_key.add_transition(":", before_value)
            before_member.add_transition('"', _create_string_state(after_key))

        # Each state below copies the transitions of an earlier one, so the order matters.
        after_comma = _list_pending_states(before_member.brackets)
        self.after_value.add_transition(",", after_comma[0])
        after_string = _list_pending_states(closing_bracket)
        for state in after_string:
            state.add_transition(",", after_comma[0])
        before_value.add_transition('"', _create_string_state(after_string[0]))
        _add_constants(before_value, self.after_value)
        _add_numbers(before_value, self.after_value)
        for state in after_comma:
            for character, successor in before_member.transitions.items():
                if character not in _WHITESPACE:
                    state.transitions[character] = successor
        self.start = _copy_state(before_member)
        self.start.brackets += closing_bracket
        self.start.add_transition(_WHITESPACE, self.start)


def _create_whitespace_state(brackets: str) -> JsonState:
    state = JsonState(brackets)
    state.add_transition(_WHITESPACE, state)
    return state


def _copy_state(original: JsonState) -> JsonState:
    state = JsonState(original.brackets)
    state.transitions.update(original.transitions)
    return state


def _list_pending_states(brackets: str) -> list[JsonState]:
    """Return the states that count a pending character and the whitespace after it."""
    states = [JsonState(brackets, length) for length in range(1, _MAX_PENDING_LENGTH + 1)]
    for state, successor in itertools.pairwise(states):
        state.add_transition(_WHITESPACE, successor)
    return states


def _create_string_state(after_string: JsonState) -> JsonState:
    content = JsonState()
    content.is_in_string = True
    content.default = content
    content.add_transition(_CONTROL_CHARACTERS, REJECTED)
    content.add_transition('"', after_string)
    escape = JsonState(pending_length=1)
    content.add_transition("\\", escape)
    escape.add_transition('"\\/bfnrt', content)
    hex_digits = [JsonState(pending_length=length) for length in range(2, 6)]
    escape.add_transition("u", hex_digits[0])
    for state, successor in itertools.pairwise([*hex_digits, content]):
        state.add_transition(string.hexdigits, successor)
    return content


def _add_constants(before_value: JsonState, after_value: JsonState) -> None:
    for constant in ("true", "false", "null"):
        state = before_value
        for character in constant[:-1]:
            state = state.transitions.setdefault(character, JsonState())
        state.add_transition(constant[-1], after_value)


def _add_numbers(before_value: JsonState, after_value: JsonState) -> None:
    zero, integer, fraction, exponent = (_copy_state(after_value) for _ in range(4))
    after_minus, after_point, after_e, after_exponent_sign = (JsonState() for _ in range(4))
    before_value.add_transition("-", after_minus)
    for state in (before_value, after_minus):
        state.add_transition("0", zero)
        state.add_transition("123456789", integer)
    integer.add_transition(string.digits, integer)
    for state in (zero, integer):
        state.add_transition(".", after_point)
    for state in (after_point, fraction):
        state.add_transition(string.digits, fraction)
    for state in (zero, integer, fraction):
        state.add_transition("eE", after_e)
    after_e.add_transition("+-", after_exponent_sign)
    for state in (after_e, after_exponent_sign, exponent):
        state.add_transition(string.digits, exponent)


CONTAINERS = {"{": ContainerStates("}"), "[": ContainerStates("]")}
