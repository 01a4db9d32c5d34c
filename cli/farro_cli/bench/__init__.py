"""`farro bench`, and the workloads that it shares with benchmarks/."""
