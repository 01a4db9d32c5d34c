"""Every use of AgentChat's private attributes, as they are in AgentChat 0.7.5."""
