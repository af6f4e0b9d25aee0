"""The buffer: one set of tables and transactions, over a storage that decides where the bytes live."""

from rollbook.buffer.api import Buffer, Lease, open_buffer

__all__ = ["Buffer", "Lease", "open_buffer"]
