"""Commits the writes of many agents in one transaction. It knows nothing of turns.

`write` has its input and its output, `group_committer` the loop, and `batch` one transaction.
"""
