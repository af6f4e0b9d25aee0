"""An operator that acknowledges rollouts, which the explorer itself does not print."""


def report_stored_groups(experiences, state):
    """Print how many groups came before this one. Their writes to the state are visible, so they are committed."""
    count = state.get("count", 0)
    print(f"{count} groups are stored", flush=True)
    state["count"] = count + 1
    return experiences
