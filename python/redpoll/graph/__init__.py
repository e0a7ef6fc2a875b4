"""Task graphs in Dask's format, and a scheduler for Dask's collections. Dask itself is optional."""

from redpoll.graph._accelerate import accelerate_dask
from redpoll.graph._algorithms import cull, fuse, order, toposort
from redpoll.graph._get import get

__all__ = ["accelerate_dask", "cull", "fuse", "get", "order", "toposort"]
