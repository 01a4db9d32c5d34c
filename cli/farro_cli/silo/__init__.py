"""`farro silo`: a silo as a process, or a supervisor of several."""
