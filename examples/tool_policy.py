"""One question under one tool policy: at most two requests and one lookup.

    callwright serve &
    API_TOOL_POLICY=required python examples/tool_policy.py

API_ROOT_URL     a Chat Completions endpoint (default: http://127.0.0.1:8000/v1)
API_KEY          its key, if it needs one
API_MODEL        the model to request (default: "default"; a one-model server accepts any name)
API_TOOL_POLICY  forced (the default), required, auto or none
"""

import json
import os
import sys

from callwright import CallwrightError, ToolLoop

STOCK = {"NOTEBOOK": 42, "PENCIL": 310}


def get_stock(sku: str) -> dict:
    """Look up how many items of a product are in stock.

    Args:
        sku: The product's code.
    """
    sku = sku.strip().upper()
    if sku not in STOCK:
        return {"error": "unknown product"}
    return {"sku": sku, "in_stock": STOCK[sku]}


POLICIES = {"forced": get_stock, "required": "required", "auto": "auto", "none": "none"}


def main() -> None:
    policy = os.environ.get("API_TOOL_POLICY") or "forced"
    if policy not in POLICIES:
        sys.exit(f"API_TOOL_POLICY must be one of {', '.join(POLICIES)}; received {policy!r}.")
    try:
        with ToolLoop(
            os.environ.get("API_ROOT_URL") or "http://127.0.0.1:8000/v1",
            [get_stock],
            key=os.environ.get("API_KEY"),
            model=os.environ.get("API_MODEL") or "default",
        ) as loop:
            outcome = loop.run(
                "How many NOTEBOOK items are in stock?",
                tool_choice=POLICIES[policy],
                parallel_tool_calls=False,
                max_rounds=2,
                max_calls=1,
            )
    except CallwrightError as error:
        sys.exit(f"{type(error).__name__}: {error.message}")
    print(json.dumps({"answer": outcome.answer, "tool_calls": len(outcome.calls)}))


if __name__ == "__main__":
    main()
