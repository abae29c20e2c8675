"""Decides which parts of a request a back end enforces, adjusts or rejects."""

from callwright.policy.planning import RequestPlan, plan_hosted_request, plan_self_hosted_request
from callwright.policy.schema_checks import has_patterns
from callwright.policy.tool_policy import ToolPolicy, read_tool_policy

__all__ = [
    "RequestPlan",
    "ToolPolicy",
    "has_patterns",
    "plan_hosted_request",
    "plan_self_hosted_request",
    "read_tool_policy",
]
