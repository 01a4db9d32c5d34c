import sys

import pytest

from farro import ConfigurationError


async def test_exit_during_startup_is_reported_with_the_last_output_line(start_silo):
    with pytest.raises(ConfigurationError, match=r"code 1 .*no room"):
        await start_silo(prefix=(sys.executable, "-c", "raise SystemExit('no room')"))
