"""Checks Farro's guarantees under injected faults: ``scripts/check --help``.

Clients append unique values to ledgers by every route that a message can take, and record each
outcome. `invariants` then compares the ledgers with that history. They also start, answer and
cancel runs, which `run_invariants` checks.
"""
