"""Fast paths for float32 models on a CPU. They change results only by rounding."""
