import re
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE_PATH = Path(__file__).with_name("typing_sample.py")
CHECKERS = {
    "mypy": ["--strict", "--follow-imports=silent"],
    "pyright": ["--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKERS)
def test_replies_are_typed_and_invalid_uses_are_reported(checker):
    command = [sys.executable, "-m", checker, *CHECKERS[checker], SAMPLE_PATH]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    error_lines = {
        int(line) for line in re.findall(r"sample\.py:(\d+):(?:\d+ -)? error", result.stdout)
    }
    lines = enumerate(SAMPLE_PATH.read_text().splitlines(), 1)
    expected_lines = {number for number, line in lines if line.endswith("# type error")}
    assert error_lines == expected_lines, result.stdout + result.stderr
