"""Parses Markdown's fenced code blocks, and determines which of them a kernel can run."""

from jupyter_client.kernelspec import KernelSpec
from markdown_it import MarkdownIt

from farro_kernel.messages import Block

_LANGUAGE_ALIASES = {
    **dict.fromkeys(["py", "python3", "ipython"], "python"),
    **dict.fromkeys(["sh", "shell"], "bash"),
    "js": "javascript",
    "ts": "typescript",
    "jl": "julia",
    "cpp": "c++",
}

# With HTML on, a tag such as <think> would hide the fence that follows it.
_markdown_parser = MarkdownIt("commonmark", {"html": False}).disable("inline")


def parse_fenced_blocks(text: str) -> list[Block]:
    """Returns the blocks of `text` that name a language. The others are usually quoted output."""
    return [
        Block(token.content, token.info.split()[0])
        for token in _markdown_parser.parse(text)
        if token.type == "fence" and token.info.strip()
    ]


def get_kernel_source(block: Block, spec: KernelSpec) -> str | None:
    """Returns the code that runs `block` on a kernel, or None if `spec` lacks its language."""
    language = _normalize_language(block.language)
    if language in ("", _normalize_language(spec.language)):
        return block.code
    if language == "bash" and "ipykernel_launcher" in spec.argv:
        return f"%%bash\n{block.code}\n"
    return None


def _normalize_language(language: str) -> str:
    return _LANGUAGE_ALIASES.get(language.lower(), language.lower())
