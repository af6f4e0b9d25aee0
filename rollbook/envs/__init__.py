"""Games that come with Rollbook."""
