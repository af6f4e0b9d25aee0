"""A small network for Mahjong. One set of weights reads every tile with its neighbours, so all suits learn at once."""

import torch
from torch import nn

from rollbook.envs.mahjong import encoding
from rollbook.envs.mahjong.encoding import CHI, KINDS, KONG, PONG, SUITED

_ILLEGAL_LOGIT = -1e9
_NEIGHBOUR_STEPS = (-2, -1, 0, 1, 2)
_TILE_PLANES, _TILE_FEATURES = 5, 4
_TABLE_FEATURES = 19


class Network(nn.Module):
    """Has three masked heads: an action's type, its tile, and which chi. An action's logprob sums the heads it uses."""

    neighbours: torch.Tensor
    kinds: torch.Tensor
    types: torch.Tensor

    def __init__(self, width: int = 32, hidden: int = 128) -> None:
        super().__init__()
        self.tiles = nn.Linear(_TILE_PLANES * len(_NEIGHBOUR_STEPS) + _TILE_FEATURES, width)
        self.whole = nn.Sequential(nn.Linear(2 * width + _TABLE_FEATURES, hidden), nn.ReLU())
        self.context = nn.Linear(hidden, width)
        self.tiles_again = nn.Linear(width, width)
        self.type_head = nn.Linear(hidden, 6)
        self.tile_head = nn.Linear(width, 2)
        self.chi_head = nn.Linear(hidden, 3)
        neighbours = [_neighbour(tile, step) for tile in range(KINDS) for step in _NEIGHBOUR_STEPS]
        kinds = [[tile >= SUITED, tile < SUITED and tile % 9 in (0, 8)] for tile in range(KINDS)]
        types = [0] * KINDS + [1] * KINDS + [2] * 3 + [3, 4, 5]
        self.register_buffer("neighbours", torch.tensor(neighbours), persistent=False)
        self.register_buffer("kinds", torch.tensor(kinds).float(), persistent=False)
        self.register_buffer("types", nn.functional.one_hot(torch.tensor(types)).float(), persistent=False)

    def forward(self, observations: torch.Tensor, legal: torch.Tensor) -> torch.Tensor:
        """Return logprobs [batch, 74] for observations [batch, 319] and masks of legal actions [batch, 74]."""
        features, pending, table_features = self._features(observations)
        tiles = self.tiles(features).relu_()
        held = features[..., _TILE_PLANES * _NEIGHBOUR_STEPS.index(0)]  # the plane of tiles in the hand
        pooled = torch.stack((held / 8, pending), dim=1) @ tiles
        whole = self.whole(torch.cat((pooled.flatten(1), table_features), dim=1))
        tiles = (self.tiles_again(tiles) + self.context(whole)[:, None]).relu_()

        types = _logprobs(self.type_head(whole), legal.float() @ self.types > 0)
        which_tile = _logprobs(self.tile_head(tiles).transpose(1, 2), legal[:, :CHI].unflatten(1, (2, KONG)))
        which_chi = _logprobs(self.chi_head(whole), legal[:, CHI:PONG])
        return types @ self.types.T + nn.functional.pad(torch.cat((which_tile.flatten(1), which_chi), dim=1), (0, 3))

    def _features(self, observations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return per-tile features [batch, 34, n], the one-hot pending tile [batch, 34], and the table's features."""
        planes = observations[:, : encoding.FLOWERS].unflatten(1, (encoding.PLANES, KINDS))
        hand, one_hot = planes[:, 0], nn.functional.one_hot
        pending = one_hot(observations[:, encoding.PENDING].long(), KINDS + 1)[:, :KINDS].float()
        unseen = (4 - planes.sum(1) - pending) / 4
        per_tile = torch.stack(((hand >= 1).float(), (hand >= 2).float(), (hand >= 3).float(), unseen, pending), dim=2)
        around = nn.functional.pad(per_tile, (0, 0, 0, 1)).index_select(1, self.neighbours).view(len(hand), KINDS, -1)
        tile_only = (planes[:, 1, :, None] / 3, (hand[..., None] == 4).float(), self.kinds.expand(len(hand), -1, -1))
        turn = observations[:, encoding.PLAYER : encoding.PHASE + 1].long()
        counts = observations[:, encoding.FLOWERS : encoding.WALL] / 4, observations[:, encoding.WALL, None] / 90
        pairs = per_tile[..., 1:3].sum(1) / 3
        table_features = (*counts, pairs, one_hot(turn, 4).flatten(1))
        return torch.cat((around, *tile_only), dim=2), pending, torch.cat(table_features, dim=1)


def _logprobs(logits: torch.Tensor, legal: torch.Tensor) -> torch.Tensor:
    return logits.masked_fill(~legal, _ILLEGAL_LOGIT).log_softmax(-1)


def _neighbour(tile: int, step: int) -> int:
    """Return the tile `step` ranks away in the same suit, or the padding index KINDS if there is none."""
    return tile + step if step == 0 or (tile < SUITED and (tile + step) // 9 == tile // 9) else KINDS
