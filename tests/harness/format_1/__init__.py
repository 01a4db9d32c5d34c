"""Stores that release 0.1.0 (commit 8908bcd) wrote, as SQL dumps, and the app that wrote them."""
