"""The limits that every client and silo agree on. docs/limits.md explains each."""

MIB = 1024 * 1024

MAX_VALUE_BYTES = 16 * MIB
"""The maximum size of a message, a reply, a chunk or an agent's state, as uncompressed JSON."""

MAX_NESTING = 250
MAX_KEY_BYTES = 1024
MAX_NAME_LENGTH = 255
MAX_CALL_DEPTH = 128

DEFAULT_TIMEOUT = 300.0
MAX_TIMEOUT = 30 * 24 * 3600.0

MIN_REMINDER_PERIOD = 1.0

RECENT_EVENT_SECONDS = 60.0
"""The maximum age of the events that a new subscription or a reconnecting listener can receive."""

IDEMPOTENCY_SECONDS = 24 * 3600.0
