"""Gives turns to stored messages: tells, events and reminders.

`inbox_reader` reads an agent's inbox when a commit or another silo notifies it, and `inbox_scanner`
makes up for lost notifications. `due_poller` starts what has become due.
"""
