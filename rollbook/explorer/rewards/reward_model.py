"""The `reward_model` reward: a Hugging Face sequence classifier scores each finished conversation."""

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from rollbook.config.schema import Device, ModelConfig
from rollbook.errors import ConfigError, describe_failure, suggest
from rollbook.experience import Task
from rollbook.plugins import Options
from rollbook.policy.messages import Message, text_of
from rollbook.policy.thinking import split_reasoning
from rollbook.policy.vision.media_io import MARKERS
from rollbook.utils.concurrency import PermanentFailure

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase

_lock = threading.Lock()  # A model is loaded once, and a tokenizer is not thread-safe.


class RewardModel(Options):
    """Returns the model's only logit, or the probability of `label`. The model never sees the policy's thinking."""

    concurrency: ClassVar[int] = 1
    own_timeout: ClassVar[bool] = True  # The first call downloads and loads the model.

    path: str = Field(min_length=1)
    label: str | None = None
    device: Device = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    trust_remote_code: bool = False

    def __call__(
        self, response: str, task: Task, messages: Sequence[Message] = (), content: str | None = None
    ) -> float:
        import torch

        prompt = task.prompt if isinstance(task.prompt, list) else [{"role": "user", "content": task.prompt}]
        conversation = [_without_thinking(message) for message in (messages[:-1] if messages else prompt)]
        conversation.append(
            {"role": "assistant", "content": split_reasoning(response)[1] if content is None else content}
        )
        with _lock, torch.inference_mode():
            tokenizer, model = _load(self.path, self.device, self.dtype, self.trust_remote_code)
            label_index = self._label_index(model)
            inputs = _encode(tokenizer, conversation)
            length = inputs["input_ids"].shape[1]
            positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or length
            if length > (
                limit := min(tokenizer.model_max_length, positions)
            ):  # A score of a part would be a wrong one.
                raise PermanentFailure(f"the conversation has {length} tokens, and {self.path} reads at most {limit}")
            logits = model(**inputs.to(model.device)).logits[0].float()
        if label_index is None:
            return float(logits[0])
        labels_compete = len(logits) > 1 and model.config.problem_type != "multi_label_classification"
        return float((logits.softmax(0) if labels_compete else logits.sigmoid())[label_index])

    def _label_index(self, model: "PreTrainedModel") -> int | None:
        indices = {name: int(index) for index, name in (model.config.id2label or {}).items()}
        if self.label is None and len(indices) == 1:
            return None
        if self.label not in indices:
            hint = suggest(self.label or "", indices)
            raise ConfigError(f"Set the reward's label to the output of {self.path} that is to be rewarded. {hint}")
        return indices[self.label]


def _without_thinking(message: Message) -> dict[str, str]:
    text = text_of(message, MARKERS)
    return {"role": message["role"], "content": split_reasoning(text)[1] if message["role"] == "assistant" else text}


def _encode(tokenizer: "PreTrainedTokenizerBase", conversation: list[dict[str, str]]) -> "BatchEncoding":
    """Apply the model's chat template. A model without one reads a pair of texts: the prompt and the response."""
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(conversation, tokenize=False)
        return tokenizer(text, add_special_tokens=False, return_tensors="pt")
    *prompt, response = (message["content"] for message in conversation)
    return tokenizer(["\n\n".join(prompt)], [response], return_tensors="pt")


@functools.cache
def _load(
    path: str, device_name: str, dtype_name: str, trust_remote_code: bool
) -> tuple["PreTrainedTokenizerBase", "PreTrainedModel"]:
    import transformers

    from rollbook.policy.loader import choose_device, compute_dtype

    device = choose_device(device_name)
    dtype = compute_dtype(ModelConfig.model_validate({"path": path, "dtype": dtype_name}), device)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            path, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load the reward model {path}: {describe_failure(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(
            f"{path} is not a reward model: it has no weights for {missing[0]}, so it would score at random."
        )
    return tokenizer, model.to(device).eval()
