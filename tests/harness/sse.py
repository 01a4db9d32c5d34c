"""A reader of server-sent events."""

import json


async def read_events(response, limit=None):
    """Return the events of `response` as dicts, until the stream ends or `limit` have been read."""
    events = []
    while len(events) != limit and (block := await response.content.readuntil(b"\n\n")):
        fields = dict(line.split(": ", 1) for line in block.decode().split("\n") if ": " in line)
        if fields:
            events.append({**fields, "data": json.loads(fields["data"])})
    return events
