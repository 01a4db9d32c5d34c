"""Hosts AgentChat teams as durable conversations.

`registration.host` adds an agent type whose grain is `conversation.Conversation`. For each run that
grain builds the team, instruments it with a `TeamAdapter`, and executes it in a `RunAttempt`, which
turns the team's calls into steps, and commits its messages and snapshots.
`RemoteTeam` and `RemoteAgent` are the client side.
"""
