"""Fast paths for a GPU. Each is compared with the plain model at start-up, and is used only if they agree."""
