"""Find the tokens of a chat template that the model's embeddings lack, or that its pre-training never saw."""

import logging

import jinja2
import torch
from torch.nn import functional
from transformers import PreTrainedModel

from rollbook.errors import ConfigError
from rollbook.policy.tokenizer import ChatTokenizer

log = logging.getLogger(__name__)

# Tokens that never occur in training all get the same gradient, so their rows of the output head end up alike.
# In SmolLM2-135M-Instruct their cosine similarity is 1.00000, and that of its chat tokens is at most 0.993.
UNTRAINED_SIMILARITY = 0.999
_CHUNK_ROWS = 8192
_RESPONSE = "123"


def check_embeddings_cover(tokenizer: ChatTokenizer, vocab_size: int) -> None:
    """Raise ConfigError if every conversation needs a token without an embedding, and warn of any other such token."""
    beyond = {token_id: text for text, token_id in tokenizer.hf_tokenizer.get_vocab().items() if token_id >= vocab_size}
    if not beyond:
        return
    needed = beyond.keys() & {*tokenizer.eos_ids, *tokenizer.encode(_conversation(tokenizer))}
    named = sorted(needed or beyond)
    tokens = ", ".join(f"{beyond[token_id]!r} (id {token_id})" for token_id in named[:5])
    tokens += f" and {len(named) - 5} more" if len(named) > 5 else ""
    problem = f"The tokenizer has {tokens}, but the model has only {vocab_size} embeddings."
    if needed:
        raise ConfigError(
            f"{problem} Every conversation needs that. Call resize_token_embeddings(len(tokenizer)) on the model and "
            "save it again, or use the tokenizer and the chat template that it was trained with."
        )
    log.warning("%s Text that contains such a token cannot be trained on.", problem)


def untrained_template_tokens(model: PreTrainedModel, tokenizer: ChatTokenizer) -> list[int]:
    """Return the template's untrained special tokens if one of them closes a response, as in a base model.

    A chat model can have untrained rows too, but only for tokens that it is never asked to write.
    """
    head = model.get_output_embeddings().weight
    added = tokenizer.hf_tokenizer.get_added_vocab()
    after_response = tokenizer.encode(_conversation(tokenizer).rpartition(_RESPONSE)[2])
    closing = [token_id for token_id in after_response if token_id in added.values()]
    if not _with_twin_rows(head, closing):
        return []
    template = str(tokenizer.hf_tokenizer.chat_template)
    in_template = {token_id for text, token_id in added.items() if text in template and token_id < len(head)}
    return _with_twin_rows(head, sorted(in_template.union(closing)))


def _conversation(tokenizer: ChatTokenizer) -> str:
    messages = [{"role": "user", "content": "0"}, {"role": "assistant", "content": _RESPONSE}]
    try:
        return tokenizer.render(messages, finished=True)
    except jinja2.TemplateError:  # A template may demand more, such as a system message.
        return tokenizer.hf_tokenizer.eos_token or ""


@torch.no_grad()
def _with_twin_rows(head: torch.Tensor, token_ids: list[int]) -> list[int]:
    """Return the tokens whose row of the output head is zero, or nearly the same as another token's."""
    rows = functional.normalize(head[token_ids].float())
    alike = sum(
        (functional.normalize(chunk.float()) @ rows.T > UNTRAINED_SIMILARITY).sum(0)
        for chunk in head.split(_CHUNK_ROWS)
    )
    # A row is like itself, unless it is zero.
    return [token_id for token_id, count in zip(token_ids, torch.as_tensor(alike).tolist(), strict=True) if count != 1]
