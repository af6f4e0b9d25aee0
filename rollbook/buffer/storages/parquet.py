"""The Arrow type of a record's `inputs`, which the file storage and the Parquet export share."""

import pyarrow as pa

INPUTS = pa.list_(
    pa.struct([("name", pa.string()), ("dtype", pa.string()), ("shape", pa.list_(pa.int64())), ("data", pa.binary())])
)
