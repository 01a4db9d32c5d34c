"""Serves AutoGen's `AgentRpc` protocol from a silo, for unmodified gRPC workers."""
