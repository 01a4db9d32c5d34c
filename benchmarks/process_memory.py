"""Reads a process's memory usage from Linux's /proc."""

import re
from pathlib import Path


def read_rss_bytes(pid):
    return _read_status_bytes(pid, "VmRSS")


def read_peak_rss_bytes(pid):
    return _read_status_bytes(pid, "VmHWM")


def _read_status_bytes(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", status)[1])
