"""Fuzzes the dialects: every failure is a CallwrightError, and no invalid call is delivered.

pip install atheris && python -m fuzz.dialects -max_total_time=60
"""

import contextlib
import json
import sys

import atheris

with atheris.instrument_imports(
    include=["callwright.dialects", "callwright.policy", "callwright.validation"]
):
    from callwright.dialects import DIALECTS
    from callwright.errors import CallwrightError
    from tests.dialects.offline import build_client_response, build_upstream_body

from tests.dialects.fuzz_seeds import REQUESTS, RESPONSES
from tests.dialects.wire import APIS, ClientView, build_client_request, encode_stream


def list_locations(value):
    """Return a (container, key) pair for every value that is nested in `value`."""
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        keys = range(len(value))
    else:
        return []
    locations = []
    for key in keys:
        locations.append((value, key))
        locations += list_locations(value[key])
    return locations


EDGE_VALUES = [None, True, -1, 1.5, 2**70, "", "\n", "{", "cw1."]  # "cw1." starts a signature.
EDGE_VALUES += [[], {}, [None], [{}], {"type": []}]
SEED_LOCATIONS = list_locations([REQUESTS, RESPONSES])
SEED_VALUES = [container[key] for container, key in SEED_LOCATIONS]
SEED_KEYS = sorted({key for _, key in SEED_LOCATIONS if isinstance(key, str)})


def copy_json(value):
    return json.loads(json.dumps(value))


def mutate_json(value, provider):
    """Return a copy of `value` with up to four members deleted, inserted or replaced."""
    value = copy_json(value)
    for _ in range(provider.ConsumeIntInRange(1, 4)):
        locations = list_locations(value)
        if not locations:
            break
        container, key = provider.PickValueInList(locations)
        operation = provider.PickValueInList(["delete", "insert", "replace", "replace"])
        candidates = EDGE_VALUES if provider.ConsumeBool() else SEED_VALUES
        new_value = copy_json(provider.PickValueInList(candidates))
        if operation == "delete":
            del container[key]
        elif operation == "replace":
            container[key] = new_value
        elif isinstance(container, list):
            container.insert(key, copy_json(provider.PickValueInList(container)))
        else:
            container[provider.PickValueInList(SEED_KEYS)] = new_value
    return value


def corrupt_bytes(data, provider):
    """Insert one arbitrary byte into a third of the inputs."""
    offset = provider.ConsumeIntInRange(0, len(data))
    byte_count = provider.PickValueInList([0, 0, 1])
    return data[:offset] + provider.ConsumeBytes(byte_count) + data[offset:]


def check_request(client, api, provider):
    body = json.dumps(mutate_json(REQUESTS[client], provider)).encode()
    body = corrupt_bytes(body, provider)
    is_basic = client != api and provider.ConsumeBool()
    try:
        upstream_body = build_upstream_body(client, api, body, is_basic)
    except CallwrightError as error:
        assert error.status == 400
        assert json.loads(DIALECTS[client].encode_error(error))
    else:
        # The encoded body must be a valid request in the upstream's dialect.
        DIALECTS[api].decode_request(upstream_body)


def check_response(client, api, provider):
    is_streaming = provider.ConsumeBool()
    body, events = provider.PickValueInList(RESPONSES[api])
    if is_streaming:
        data = encode_stream(mutate_json(events, provider))
    else:
        data = json.dumps(mutate_json(body, provider)).encode()
    request = build_client_request(client, api, "strict", stream=is_streaming)
    response = build_client_response(client, api, request, corrupt_bytes(data, provider))

    # A relayed response keeps the upstream's malformed fields, so a client may fail to read it.
    client_errors = (AssertionError, AttributeError, LookupError, TypeError)
    view = None
    with contextlib.suppress(*(client_errors if client == api else ())):
        view = ClientView(client, response)
    if view is None:
        return
    assert not (view.calls and view.error), response.text
    for name, arguments in view.calls:
        assert name in ("tool_0", "tool_1"), response.text
        assert set(arguments) == {"path", "limit"}, response.text


def check_input(data: bytes) -> None:
    provider = atheris.FuzzedDataProvider(data)
    client = provider.PickValueInList([*APIS])
    api = provider.PickValueInList([*APIS])
    if provider.ConsumeBool():
        check_request(client, api, provider)
    else:
        check_response(client, api, provider)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check_input)
    atheris.Fuzz()
