"""Images and videos: `media_io` reads them, `processor` turns them into tokens, and `encoder` into embeddings."""
