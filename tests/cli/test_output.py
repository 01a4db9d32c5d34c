from farro_cli.output import escape_text


def test_escape_text_keeps_non_ascii_text_and_escapes_control_characters():
    assert escape_text("é中\x1b[2J\x9b\n\u202e\ud800") == r"é中\x1b[2J\x9b\n\u202e\ud800"
