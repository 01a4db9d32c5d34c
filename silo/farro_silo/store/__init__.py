"""The store: state, call results, stored messages and the fence, in SQLite or PostgreSQL."""

from farro_silo.store.database import Conflict, StoreUnavailable
from farro_silo.store.store import Store, open_store

__all__ = ["Conflict", "Store", "StoreUnavailable", "open_store"]
