"""Find the tokens of a chat template that the model's embeddings lack, or that its pre-training never saw."""

import logging

import jinja2
import torch
from torch.nn import functional
from transformers import PreTrainedModel

from rollbook.errors import ConfigError
from rollbook.policy import parity
from rollbook.policy.tokenizer import ChatTokenizer

log = logging.getLogger(__name__)

# Tokens that never occur in training all get the same gradient, so their rows of the output head end up alike.
# In SmolLM2-135M-Instruct their cosine similarity is 1.00000, and that of its chat tokens is at most 0.993.
UNTRAINED_SIMILARITY = 0.999
# A model has learned to tell two similar rows apart if their logits differ by this much somewhere in a conversation.
TRAINED_LOGIT_GAP = 2.0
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
    conversation, closing = _conversation(tokenizer), []
    for token_id in tokenizer.encode(conversation.rpartition(_RESPONSE)[2]):
        if token_id in added.values():
            closing.append(token_id)
        if token_id in tokenizer.eos_ids:  # The model never writes what the template puts after this.
            break
    suspects = _twins(head, closing)
    if all(_can_write(model, tokenizer, conversation, token_id, twins) for token_id, twins in suspects.items()):
        return []
    template = str(tokenizer.hf_tokenizer.chat_template)
    in_template = {token_id for text, token_id in added.items() if text in template and token_id < len(head)}
    return list(_twins(head, sorted(in_template.union(closing))))


@torch.no_grad()
def _can_write(
    model: PreTrainedModel, tokenizer: ChatTokenizer, conversation: str, token_id: int, twins: list[int]
) -> bool:
    """Return whether the model can single out a token among its twins. A twin that also stops it is no rival."""
    if not twins:  # The token's row is zero.
        return False
    rivals = [twin for twin in twins if not {token_id, twin} <= tokenizer.eos_ids]
    input_ids = torch.tensor([tokenizer.encode(conversation)], device=model.device)
    with parity.in_float32(model):
        logits = model(input_ids=input_ids, use_cache=False).logits[0]
    return bool(((logits[:, rivals] - logits[:, [token_id]]).abs().amax(0) > TRAINED_LOGIT_GAP).all())


def _conversation(tokenizer: ChatTokenizer) -> str:
    messages = [{"role": "user", "content": "0"}, {"role": "assistant", "content": _RESPONSE}]
    try:
        return tokenizer.render(messages, finished=True)
    except jinja2.TemplateError:  # A template may demand more, such as a system message.
        return tokenizer.hf_tokenizer.eos_token or ""


@torch.no_grad()
def _twins(head: torch.Tensor, token_ids: list[int]) -> dict[int, list[int]]:
    """Return the tokens whose row of the output head is zero or nearly the same as others', with those others."""
    rows = functional.normalize(head[token_ids].float())
    similarities = torch.cat([rows @ functional.normalize(chunk.float()).T for chunk in head.split(_CHUNK_ROWS)], 1)
    twins = {}
    for token_id, similarity in zip(token_ids, similarities, strict=True):
        alike = (similarity > UNTRAINED_SIMILARITY).nonzero().flatten().tolist()
        if alike != [token_id]:  # A row is like itself, unless it is zero.
            twins[token_id] = [other for other in alike if other != token_id]
    return twins
