import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from farro_silo.testing import LocalEtcd
from harness.postgres import Postgres

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    for name in [name for name in os.environ if name.startswith("FARRO_")]:
        del os.environ[name]
    directories = (Path(sys.executable).parent, os.environ["PATH"], ROOT / ".tools" / "bin")
    os.environ["PATH"] = os.pathsep.join(map(str, directories))


@pytest.fixture(scope="session")
def etcd_program():
    subprocess.run([ROOT / "scripts" / "get-server", "etcd"], check=True)


@pytest.fixture(scope="session")
def etcd(etcd_program):
    """Yields the URL of an etcd that tests share. Each test must use a unique cluster name."""
    with LocalEtcd() as server:
        yield server.url


@pytest.fixture
def dedicated_etcd(etcd_program):
    """Yields an etcd that only this test uses, so the test may kill it."""
    with LocalEtcd() as server:
        yield server


def pytest_collection_modifyitems(items):
    """Runs the slowest tests first, so that they do not keep one worker busy at the end."""
    items.sort(key=lambda item: item.path.name != "test_checker.py")


@pytest.fixture(scope="session")
def postgres_program():
    subprocess.run([ROOT / "scripts" / "get-server", "postgres"], check=True)


@pytest.fixture(scope="session")
def postgres(postgres_program):
    """Yields a PostgreSQL server that tests share. `postgres_url` gives a test its own database."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer_program():
    subprocess.run([ROOT / "scripts" / "get-server", "pgbouncer"], check=True)


@pytest.fixture
async def postgres_url(postgres):
    url = await postgres.create_database()
    yield url
    await postgres.run_sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")
