"""Prints the events of a run or a conversation for a person."""

import sys

from farro.events import Event
from farro_cli.output import escape_lines, escape_text, format_json_line, print_json


class EventPrinter:
    """Prints tokens as they arrive, and omits the stored message that repeats them."""

    def __init__(self, agent_type: str, as_json: bool) -> None:
        self.typed_line: str | None = None
        """The input that the terminal has already echoed, so its event is not printed."""
        self._agent_type = agent_type
        self._as_json = as_json
        self._streaming_source: str | None = None
        """The participant whose tokens are on the unfinished output line."""
        self._tokens: dict[str, list[str]] = {}
        """By source, the tokens that have been printed since its last message."""

    def print_event(self, event: Event) -> None:
        if self._as_json:
            return print_json(event)
        if event.number and event.position:
            return  # already printed as a provisional event
        text = escape_lines(event.text)
        match event.kind:
            case "token":
                self._print_token(event)
            case "message":
                self._print_message(event)
            case "event":
                self._start_line(f"[{escape_text(event.name)} {format_json_line(event.value)}]")
            case "question":
                self.print_question(event.source, event.text)
            case "answer" if event.source == self._agent_type:  # a team repeats it as a message
                self._print_message(Event("message", event.run, source="user", text=event.text))
            case "retraction":
                self._tokens.clear()
                self._start_line("[that turn was cut short]")
            case "end":
                self._start_line(f"[{text or 'done'}]")
            case "failure":
                self._start_line(f"[failed: {text}]")
            case "reset":
                self._start_line("[reset]")

    def print_question(self, source: str, text: str) -> None:
        """A team's question names the participant who answers. A native agent's names the agent."""
        if not self._as_json:
            verb = "asks" if source == self._agent_type else "is asked"
            self._start_line(f"[{escape_text(source)} {verb}] {escape_lines(text)}".rstrip())

    def print_hint(self, text: str) -> None:
        """Prints guidance that a program, which reads JSON, doesn't need."""
        if not self._as_json:
            self._start_line(f"[{escape_text(text)}]")

    def print_warning(self, text: str) -> None:
        if self._as_json:
            print(f"farro: {escape_text(text)}", file=sys.stderr)
        self.print_hint(text)

    def _print_token(self, token: Event) -> None:
        if self._streaming_source != token.source:
            self._start_line(f"{escape_text(token.source)}: ", end="")
        self._streaming_source = token.source
        self._tokens.setdefault(token.source, []).append(token.text)
        print(escape_lines(token.text), end="", flush=True)

    def _print_message(self, message: Event) -> None:
        tokens = self._tokens.pop(message.source, None)
        if tokens and (message.text == "".join(tokens) or _is_model_reply(message)):
            if message.source == self._streaming_source:
                self._start_line("", end="")
        elif message.text == self.typed_line:
            self.typed_line = None
        elif message.text:
            self._start_line(f"{escape_text(message.source)}: {escape_lines(message.text)}")

    def _start_line(self, line: str, end: str = "\n") -> None:
        print("\n" * (self._streaming_source is not None) + line, end=end, flush=True)
        self._streaming_source = None


def _is_model_reply(message: Event) -> bool:
    """Returns whether a framework's `message` has the streamed text, which a tool call doesn't."""
    data = message.data
    return isinstance(data, dict) and "type" in data and "ToolCall" not in str(data["type"])
