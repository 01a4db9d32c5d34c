"""The options of one kernel type."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farro import DefinitionError
from farro.limits import MAX_TIMEOUT, MIB

# With output_limit and image_limit at their maximums, a result still fits in one JSON reply.
_MAX_VALUES = {
    "time_limit": MAX_TIMEOUT,
    "memory_limit": 2**60,
    "disk_limit": 2**60,
    "process_limit": 100_000,
    "output_limit": MIB,
    "image_limit": 6 * MIB,
    "max_kernels": 100_000,
}


@dataclass(frozen=True)
class KernelSettings:
    """The validated arguments of `add_kernel`. docs/kernel.md explains each of them."""

    name: str
    kernelspec: str
    time_limit: float
    memory_limit: int
    disk_limit: int
    process_limit: int
    output_limit: int
    image_limit: int
    max_kernels: int
    root_directory: Path
    readable: Sequence[Path]
    environment: Mapping[str, str]
    is_sandboxed: bool

    def __post_init__(self) -> None:
        for option, maximum in _MAX_VALUES.items():
            value, is_integer = getattr(self, option), option != "time_limit"
            if not (isinstance(value, int if is_integer else int | float) and 0 < value <= maximum):
                expected_type = "an integer" if is_integer else "a number"
                raise DefinitionError(
                    f"{option}= must be {expected_type} above 0 and at most {maximum:.0f}, "
                    f"not {value!r}"
                )

    def get_workspace_directory(self, key: str) -> Path:
        # A key may be long, contain "/" or "..", or differ from another only in case.
        return self.root_directory / hashlib.sha256(f"{self.name}/{key}".encode()).hexdigest()
