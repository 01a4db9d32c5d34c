"""Cluster membership: joining, liveness, handoff, failover and leaving."""
