"""The operators that docs/operators.md shows."""


def drop_leaked_answers(experiences, task, metrics):
    is_leaked = str(task.answer) in str(task.prompt)
    metrics["leaked"] = is_leaked
    return [] if is_leaked else experiences


def retire_solved_tasks(experiences, task, state, after=3):
    """Drops a task's groups once `after` of them have been solved perfectly."""
    solved = state.get(task.id, 0)
    if solved >= after:
        return []
    if all(record.reward == 1 for record in experiences):
        state[task.id] = solved + 1
    return experiences


def teach_unsolved_tasks(experiences, task, add_group):
    """Replaces a group in which every episode failed with the written answer."""
    if any(record.reward for record in experiences):
        return experiences
    add_group([{"role": "user", "content": task.prompt}, {"role": "assistant", "content": str(task.answer)}])
    return []
