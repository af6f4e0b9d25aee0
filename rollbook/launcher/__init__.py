"""`rollbook run`. `supervising` restarts and stops the sides, which `local` or `on_ray` starts."""
