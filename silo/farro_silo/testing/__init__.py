"""Silos and etcd for tests, demos and benchmarks."""

from farro_silo.testing.cluster import LocalCluster
from farro_silo.testing.etcd import LocalEtcd, find_free_port

__all__ = ["LocalCluster", "LocalEtcd", "find_free_port"]
