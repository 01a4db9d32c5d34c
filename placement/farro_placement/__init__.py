"""Decides which silo owns an agent: the ring, the view, the handoff rules and etcd membership."""

from farro_placement.view import Member, Version, View

__all__ = ["Member", "Version", "View"]
