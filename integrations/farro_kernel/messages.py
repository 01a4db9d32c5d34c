"""The messages that a kernel agent handles, and their replies."""

from dataclasses import dataclass, field

from farro import Ask

TIME_LIMIT = "TimeLimit"
MEMORY_LIMIT = "MemoryLimit"
DISK_LIMIT = "DiskLimit"
PROCESS_LIMIT = "ProcessLimit"
KERNEL_DIED = "KernelDied"
UNKNOWN_LANGUAGE = "UnknownLanguage"


@dataclass
class Block:
    """A piece of source code, and the name of its language."""

    code: str
    language: str = ""
    """An empty string means the kernel's language."""


@dataclass
class Image:
    """An image that the code displayed."""

    media_type: str
    data: bytes = field(repr=False)


@dataclass
class CodeError:
    """An exception that the code raised, or the reason that the code was stopped."""

    type: str
    text: str
    traceback: str = ""


@dataclass
class Execution:
    """The result of one call's code."""

    output: str = ""
    values: list[str] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    error: CodeError | None = None
    blocks: int = 0
    truncated: bool = False
    variables_lost: bool = False

    @property
    def text(self) -> str:
        """The whole result as one string, for a model."""
        parts = [self.output.rstrip("\n"), *self.values]
        parts += [f"[{image.media_type}, {len(image.data)} bytes]" for image in self.images]
        if self.truncated:
            parts.append("[Some output was omitted: it exceeded the limit.]")
        if self.error:
            parts.append(self.error.traceback or f"{self.error.type}: {self.error.text}")
        if self.variables_lost:
            parts.append("[The kernel was restarted: the variables of earlier code are gone.]")
        return "\n".join(filter(None, parts))


@dataclass
class RunCode(Ask[Execution]):
    """Runs code in the kernel's language."""

    code: str
    time_limit: float | None = None


@dataclass
class RunMessage(Ask[Execution]):
    """Runs the fenced blocks of a Markdown text whose language the kernel supports."""

    text: str
    time_limit: float | None = None


@dataclass
class RunBlocks(Ask[Execution]):
    """Runs the blocks in order, until one fails."""

    blocks: list[Block]
    time_limit: float | None = None


@dataclass
class RestartKernel(Ask[None]):
    """Discards the kernel's variables, and keeps its files."""


@dataclass
class DeleteKernel(Ask[None]):
    """Discards the kernel's variables, and deletes its files."""
