"""Acceptance rates adapt to the model in use."""

from callwright.backends.embedded.speculative.acceptance_rates import AcceptanceRates


def test_rate_converges_to_the_outcomes_of_its_own_category():
    rates = AcceptanceRates()
    prior_rate = rates.get_rate(("unobserved",))
    for _ in range(50):
        rates.record_outcome(("accepted",), True)
        rates.record_outcome(("rejected",), False)
    assert rates.get_rate(("rejected",)) < 0.1 < 0.9 < rates.get_rate(("accepted",))
    assert rates.get_rate(("unobserved",)) == prior_rate
