"""Takes calls off connections and gives them turns.

A request passes through `sessions`, then `admission`, and becomes a `CallTurn`, which sends the
reply. `deduplication` answers a retry from the stored result of an earlier attempt.
"""
