"""The agents in a silo's memory, and the turns that they run.

`activation` has the two state machines. `dispatcher` decides when a turn starts, `scheduler` gives
it a task, and `runner` calls its handler, which acts through `context`. `commit_outcomes` takes the
committer's report back to the dispatcher.
"""
