import os
import sys
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
sys.path.append(str(EXAMPLES_DIRECTORY))


@pytest.fixture
def examples_directory():
    return EXAMPLES_DIRECTORY


@pytest.fixture(autouse=True)
def clear_openai_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)
