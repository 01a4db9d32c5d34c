from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import httpx
import pytest

from farro import AgentError, DefinitionError, NonRetryableError, RetryAfter, RetryPolicy


def test_delay_grows_to_its_maximum_for_any_attempt():
    policy = RetryPolicy(initial_delay=2, multiplier=3, max_delay=10)
    for attempt, expected in [(1, 2), (2, 6), (3, 10), (100_000, 10)]:
        assert 0.9 * expected <= policy.compute_delay(attempt) <= expected


@pytest.mark.parametrize(
    "options", [{"max_attempts": 0}, {"initial_delay": -1}, {"multiplier": 0.5}, {"max_delay": "1"}]
)
def test_invalid_policy_names_its_parameter(options):
    with pytest.raises(DefinitionError, match=f"{next(iter(options))}= must"):
        RetryPolicy(**options)


def test_retry_after_takes_seconds_timedelta_and_both_header_forms():
    in_a_minute = format_datetime(datetime.now(UTC) + timedelta(seconds=60), usegmt=True)
    for delay in (60, timedelta(minutes=1), "60", in_a_minute):
        assert RetryAfter(delay).seconds == pytest.approx(60, abs=10)
    assert RetryAfter("Thu, 01 Jan 1970 00:00:00 GMT").seconds == 0
    for delay in (-1, float("nan"), "soon"):
        with pytest.raises(ValueError, match=r"Retry-?After"):
            RetryAfter(delay)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [({"Retry-After": "7"}, 7), ({"Retry-After": "soon"}, None), ({}, None)],
)
def test_error_of_http_client_gives_its_retry_after_header(headers, expected):
    response = httpx.Response(429, headers=headers, request=httpx.Request("GET", "http://model"))
    with pytest.raises(httpx.HTTPStatusError) as raised:
        response.raise_for_status()
    assert AgentError.from_exception(raised.value).retry_after == expected


def test_non_retryable_error_stays_so_through_a_nested_call():
    callee_error = AgentError.from_exception(NonRetryableError("no"))
    caller_error = AgentError.from_exception(callee_error)
    assert (caller_error.type, caller_error.is_retryable) == ("NonRetryableError", False)
