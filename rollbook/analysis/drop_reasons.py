"""Say in words why a record or a group was dropped."""

_CANNOT_SCORE = "The model cannot compute logprobs for a record"
_EXPLANATIONS = {
    "no_reward": "The episode was not scored.",
    "no_trainable_tokens": "Every token is masked, so nothing is left to train on.",
    "rejected_side": "This is the rejected half of a preference pair, which SFT does not train on.",
    "failed": "The workflow or the reward failed on every attempt.",
    "error": "The episode ended with an error.",
    "abort": "The generation was aborted.",
    "response_truncated": "The response hit a token limit before it ended.",
    "prompt_truncated": "The prompt is longer than the model's limit.",
    "stale": "The weights that sampled it became older than sync.max_staleness before a step could use it.",
    "outdated": "It was made under settings that have since changed, so no later step may use it.",
    "non_finite": "Its batch gave a NaN or infinite loss or gradient.",
    "max_model_len": f"{_CANNOT_SCORE}, which is longer than model.max_model_len.",
    "token_outside_vocabulary": f"{_CANNOT_SCORE}, which holds a token that the model lacks.",
    "first_token_on_mask": f"{_CANNOT_SCORE}, whose first token has no context.",
    "inputs_do_not_match": f"{_CANNOT_SCORE}, whose inputs do not match its tokens.",
    "illegal_action": f"{_CANNOT_SCORE}, which holds an illegal action.",
    "logprob_gap": "The trainer's logprobs for its batch were far from the sampler's.",
    "excluded": "`rollbook replay --exclude` removed it.",
    "corrupt": "Its stored bytes fail their checksum.",
    "mask_response_truncated": "Every response was truncated and masked, so nothing is left to train on.",
    "drop_truncated": "The operator drop_truncated removes episodes that hit a token limit.",
    "drop_equal_rewards": "All episodes have the same reward, so none has an advantage.",
    "drop_near_duplicates": "The text is nearly the same as one that was kept earlier.",
}


def explain_drop(reason: str | None) -> str | None:
    return reason and _EXPLANATIONS.get(reason, f"The operator {reason} left nothing of it to train on.")
