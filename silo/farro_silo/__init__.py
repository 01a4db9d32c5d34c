"""The silo: the server that hosts agents."""

from farro_silo.settings import Settings
from farro_silo.silo import Silo

__all__ = ["Settings", "Silo"]
