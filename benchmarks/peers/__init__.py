"""Adapters that let one driver time other actor systems with Farro's workloads.

Each peer's module has:

- `connect(directory)`, which starts the server on loopback, yields a target and stops the server;
- `echo(key, text)` on that target, which calls the actor named `key`, creating it on first use;
- `AGENT_COUNT`, the number of keys that the throughput workload spreads over;
- `ACTIVATION_COUNT`, the number of new keys that the activation workload may create;
- `serve(address, directory)`, the server side, which `run_server_process` runs.
"""
