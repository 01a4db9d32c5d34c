"""Text with terminal control codes and markup, and how the CLI must print it."""

UNSAFE_TEXT = "[bold]\x1b[2J\x9b:smile:[/nope]"
ESCAPED_TEXT = r"[bold]\x1b[2J\x9b:smile:[/nope]"
