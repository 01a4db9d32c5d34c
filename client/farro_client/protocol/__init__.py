"""The wire format and its identifiers. Nothing here does I/O."""
