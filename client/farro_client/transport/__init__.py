"""Connections, which carry frames in order."""
