"""Agents that run in the runtime's own process."""
