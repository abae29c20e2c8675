"""The `parse`, `check` and `explain` commands.

check:    check_probes -> check_endpoint -> protocol_errors -> check_evaluation -> check_report
explain:  explain_inputs -> policy_summary -> replay -> root_cause -> explain_report
"""
