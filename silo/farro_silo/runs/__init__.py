"""Runs: each agent's queue of them, their execution, and the messages that control them.

The table `runs` is the truth, and an activation's `RunQueue` is its copy of that agent's rows. The
reminder `RUN_REMINDER` says when the first run is due, so a run resumes as any reminder does.
"""
