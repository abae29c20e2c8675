"""Running estimates of how often the model accepts each category of draft token."""

import math

from callwright.backends.embedded.speculative.proposer import MARKUP

# Every prediction that one token depends on. A token can, for example, both end a value and start
# the next key.
type Categories = tuple[str, ...]

# Initial acceptance rates, looked up by the full category and then by its last word.
_PRIOR_RATES = {
    MARKUP: 0.97,
    # The call's structure, from ToolCallProposer.
    "start tag": 0.7,
    "tool": 0.8,
    "tool dominant": 0.97,
    "tool repeated": 0.9,
    "key repeated": 0.95,
    "key mentioned": 0.7,
    "key unmentioned": 0.3,
    "turn end": 0.9,
    "turn end with unused keys": 0.7,
    "next call likely": 0.9,
    "next call possible": 0.7,
    # The first token of a value.
    "boolean": 0.8,
    "member mentioned": 0.95,
    "list": 0.9,
    "literal": 0.95,
    "sibling": 0.93,
    "scaled": 0.85,
    "repeated": 0.6,
    "labeled": 0.6,
    "number labeled": 0.9,
    "number ambiguous": 0.7,
    "number unique": 0.8,
    "used": 0.1,
    # The later tokens of a value.
    "continuation": 0.96,
    "word continuation": 0.8,
    "list continuation": 0.88,
    # The markup that ends a value.
    "terminator": 0.9,
    "number terminator": 0.97,
    "sibling terminator": 0.97,
    "name terminator": 0.8,
    "word terminator": 0.55,
    "unknown terminator": 0.25,
    # From NgramProposer. The number is the length of the match in bytes.
    "ngram6": 0.3,
    "ngram12": 0.5,
    "ngram24": 0.7,
    "ngram48": 0.9,
    "ngram96": 0.96,
    "ngram192": 0.988,
    "ngram384": 0.996,
    "call ngram6": 0.45,
    "call ngram12": 0.6,
    "call ngram24": 0.82,
    "call ngram48": 0.96,
    "call ngram96": 0.975,
    "resumed3": 0.55,
    "resumed6": 0.75,
    "resumed12": 0.9,
    "resumed24": 0.95,
}
_DEFAULT_PRIOR_RATE = 0.5
_PRIOR_SAMPLE_COUNT = 8  # A prior rate weighs as much as this many observations.
_MAX_SAMPLE_COUNT = 400  # From this count on, the mean is an exponential moving average.


class AcceptanceRates:
    """Shared by the requests with one cache salt. It stores counts and none of their text."""

    def __init__(self) -> None:
        self._rates: dict[Categories, float] = {}
        self._sample_counts: dict[Categories, int] = {}

    def get_rate(self, categories: Categories) -> float:
        """Return the probability that the model accepts a draft token with `categories`."""
        if categories in self._rates:
            return self._rates[categories]
        return math.prod(map(_get_prior_rate, categories))

    def record_outcome(self, categories: Categories, is_accepted: bool) -> None:
        rate = self.get_rate(categories)
        previous_count = self._sample_counts.get(categories, _PRIOR_SAMPLE_COUNT)
        sample_count = min(previous_count + 1, _MAX_SAMPLE_COUNT)
        self._rates[categories] = rate + (is_accepted - rate) / sample_count
        self._sample_counts[categories] = sample_count


def _get_prior_rate(category: str) -> float:
    if category in _PRIOR_RATES:
        return _PRIOR_RATES[category]
    last_word = category.rpartition(" ")[2]
    return _PRIOR_RATES.get(last_word, _DEFAULT_PRIOR_RATE)
