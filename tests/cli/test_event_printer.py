from farro.events import Event
from farro_cli.event_printer import EventPrinter


def print_events(capsys, *events):
    printer = EventPrinter("bot", as_json=False)
    for kind, source, text in events:
        printer.print_event(Event(kind, "run", source=source, text=text))
    return capsys.readouterr().out.splitlines()


def test_each_streamed_message_is_printed_once_on_its_own_line(capsys):
    assert print_events(
        capsys,
        ("token", "bot", "On"),
        ("token", "bot", "e"),
        ("message", "bot", "One"),
        ("token", "bot", "Two"),
        ("token", "critic", "Hm"),
        ("message", "bot", "Two"),
        ("message", "critic", "Hm"),
        ("message", "bot", "Two"),
    ) == ["bot: One", "bot: Two", "critic: Hm", "bot: Two"]


def test_message_is_printed_if_its_tokens_were_retracted_or_differ(capsys):
    assert print_events(
        capsys,
        ("token", "bot", "One"),
        ("retraction", "", ""),
        ("message", "bot", "One"),
        ("token", "bot", "wo"),
        ("message", "bot", "Two"),
    ) == ["bot: One", "[that turn was cut short]", "bot: One", "bot: wo", "bot: Two"]
