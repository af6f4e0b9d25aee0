"""Fast paths for a GPU. Each is compared with the unoptimised model at start-up, and is used only if they agree."""
