"""The experience buffer: one set of SQL tables and transactions, which run on any of the backends in `storages/`.

Start with api.py. The transactions are in write.py, leases.py and read.py, and the tables are in schema.py.
"""

from rollbook.buffer.api import Buffer, Lease, open_buffer

__all__ = ["Buffer", "Lease", "open_buffer"]
