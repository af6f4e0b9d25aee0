"""The public SQL views, with what each column means. docs/sql.md has the full reference."""

_TASK_ID = "The task's id, such as train:7."
_GROUP_ID = "The group's id, such as train:7:0."
_EPISODE_ID = "The episode's id, which its turns share."
_EXPERIENCE_ID = "The record's id in experiences."
_TURN = "The turn within the episode, counted from 0."
_VERSION = "The version of the weights that sampled it."
_SOURCE = "The name of the task's dataset."
_CREATED_AT = "When it was stored."

VIEWS = {  # Each view's description, and the meanings of its columns.
    "experiences": (
        "One row per record, which is one turn of an episode.",
        {
            "id": "The record's id. It grows in the order of storage.",
            "group_id": _GROUP_ID,
            "task_id": _TASK_ID,
            "episode_id": _EPISODE_ID,
            "turn": _TURN,
            "split": "train or eval.",
            "policy_version": _VERSION,
            "prompt": "The context. From the second turn on, it holds only the new text.",
            "response": "The text that the model generated.",
            "prompt_tokens": "The number of context tokens.",
            "response_tokens": "The number of sampled tokens.",
            "finish_reason": "stop, length, abort or error.",
            "stop_reason": "The exact cause of the ending, such as eos.",
            "truncate_status": "prompt_truncated, response_truncated or null.",
            "raw_reward": "The episode's reward before operators.",
            "reward": "The episode's reward after operators. Every turn repeats it.",
            "trainable_tokens": "The number of sampled tokens that operators left unmasked.",
            "status": "ready, leased, trained or dropped. It is null in an evaluation.",
            "dropped_by": "The operator or other reason that dropped the record.",
            "use_count": "The number of steps that trained on the record.",
            "priority": "The group's priority.",
            "info": "JSON from the workflow and operators. Read it with info ->> 'key'.",
            "created_at": _CREATED_AT,
            "source": _SOURCE,
            "explorer": "The host and process that generated the group.",
            "written": "Whether it is an expert example or was added by an operator, and so was not sampled.",
            "parent_id": "The group from which an operator derived this one.",
            "added_by": "The operator that added the group.",
        },
    ),
    "training_log": (
        "One row per record in each step's batch.",
        {
            "step": "The training step, counted from 1.",
            "group_id": _GROUP_ID,
            "experience_id": _EXPERIENCE_ID,
            "advantage": "The advantage that the step gave the record.",
        },
    ),
    "metrics": (
        "One row per metric and step.",
        {
            "step": "The training step. Step 0 is the evaluation before training.",
            "name": "The metric, such as rollout/reward.",
            "value": "The metric's value.",
        },
    ),
    "failures": (
        "One row per episode that failed on every attempt.",
        {
            "task_id": _TASK_ID,
            "group_id": _GROUP_ID,
            "episode_id": "The episode's id.",
            "stage": "What failed, such as the workflow or the reward.",
            "attempts": "How often the episode was tried.",
            "error": "The last error.",
            "traceback": "The last error's traceback.",
            "created_at": _CREATED_AT,
        },
    ),
    "tasks": (
        "One row per task that the run has used.",
        {
            "id": _TASK_ID,
            "source": _SOURCE,
            "split": "train or eval.",
            "prompt": "The task's prompt.",
            "answer": "The task's reference answer.",
            "data": "The dataset's row as JSON, without media.",
            "visits": "How often the task was drawn for training.",
            "mean_reward": "The mean reward of those visits, before operators.",
        },
    ),
    "task_history": (
        "One row per draw of a training task. Retention never prunes it.",
        {
            "number": "The draw's place in the run's order of tasks.",
            "task_id": _TASK_ID,
            "visit": "The number of earlier draws of this task.",
            "policy_version": _VERSION,
            "rewards": "The episodes' rewards before operators, as a JSON list.",
            "mean_reward": "The mean of those rewards.",
        },
    ),
    "tool_calls": (
        "One row per tool call.",
        {
            "experience_id": _EXPERIENCE_ID,
            "group_id": _GROUP_ID,
            "task_id": _TASK_ID,
            "episode_id": _EPISODE_ID,
            "turn": _TURN,
            "position": "The call's place within its response.",
            "name": "The tool's name. It is null if the call could not be parsed.",
            "arguments": "The arguments as JSON.",
            "result": "The text that the model received.",
            "error": "Why the call failed, or null.",
            "seconds": "How long the tool ran.",
        },
    ),
    "served_episodes": (
        "One row per episode of an agent that calls the model over HTTP.",
        {
            "id": "The episode's id.",
            "task_id": "The task that the agent named.",
            "group_name": "The group that the agent named.",
            "status": "open, ended or grouped.",
            "reward": "The reward, or null while the episode waits for one.",
            "group_id": "The stored group that the episode became part of.",
            "created_at": _CREATED_AT,
        },
    ),
    "pending_calls": (
        "One row per call of a served episode that is not in a group yet.",
        {
            "id": "The completion's id.",
            "episode_id": "The episode's id in served_episodes.",
            "turn": _TURN,
            "policy_version": _VERSION,
            "prompt": "The context that is new in this call.",
            "response": "The text that the model generated.",
        },
    ),
}
