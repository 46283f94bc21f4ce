"""Schemathesis hooks for tests/relay/admin/openapi.rs, which runs it in the relay's directory."""

import schemathesis
from schemathesis.core import NotSet

PULL = "/api/v1/targets/{name}/pull"
WAITS = {"/api/v1/drain": "timeout_seconds", PULL: "wait_seconds"}


@schemathesis.hook
def before_call(context, case, kwargs):
    """Shortens each valid wait, and leaves an invalid one for the relay to refuse."""
    if case.path == PULL and isinstance(case.body, NotSet):
        case.body = {}
        case.media_type = "application/json"
    if case.path not in WAITS or not isinstance(case.body, dict):
        return
    wait = case.body.get(WAITS[case.path])
    is_number = type(wait) in (int, float)
    if wait is None or (is_number and wait > 0 and (case.path != PULL or wait <= 60)):
        case.body[WAITS[case.path]] = 0


@schemathesis.hook
def after_call(context, case, response):
    """Records the successes, because a response's schema is checked only if the response occurs."""
    if response.status_code == 200:
        with open("succeeded", "a") as file:
            print(case.operation.label, file=file)
