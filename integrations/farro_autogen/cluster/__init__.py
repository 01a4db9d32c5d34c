"""Connects a runtime to a cluster: hosts its agents there, and sends messages to them."""
