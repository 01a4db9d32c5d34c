from pathlib import Path

import pytest

from harness.turns import ManualDispatcher, run_ready_tasks

# The tests whose outcome depends on the database's behaviour. The others run only on SQLite.
PATHS_TESTED_ON_BOTH_STORES = [
    Path(__file__).parent / path
    for path in (
        "activations",
        "cluster",
        "commits",
        "delivery",
        "store",
        "calls/test_drain.py",
        "calls/test_retries.py",
        "calls/test_retry_rule.py",
        "calls/test_streams.py",
        "http/test_admin.py",
        "test_silo.py",
    )
]


def pytest_generate_tests(metafunc):
    path = metafunc.definition.path
    uses_both_stores = any(map(path.is_relative_to, PATHS_TESTED_ON_BOTH_STORES))
    if uses_both_stores and "store_url" in metafunc.fixturenames:
        metafunc.parametrize("store_url", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def store_url(request, tmp_path):
    """Returns the URL of an empty store, for one cluster."""
    if getattr(request, "param", "sqlite") == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path / 'state.db'}"


@pytest.fixture
async def manual():
    manual = ManualDispatcher()
    yield manual
    manual.dispatcher.abort()
    await run_ready_tasks()
