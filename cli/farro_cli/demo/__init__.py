"""`farro demo`: a short demonstration that needs no running cluster."""
