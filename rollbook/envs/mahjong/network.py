"""A small network for Mahjong. One set of weights reads every tile with its neighbours, so all suits learn at once."""

import torch
from torch import nn

from rollbook.envs.mahjong import encoding
from rollbook.envs.mahjong.encoding import CHI, KINDS, KONG, PONG, SUITED

_NEVER = -1e9
_REACH = (-2, -1, 0, 1, 2)
_TILE_PLANES, _TILE_FACTS = 5, 4
_FACTS = 19


class Network(nn.Module):
    """Three masked heads: the action's type, its tile, and which chi. Its logprob sums the heads that it uses."""

    neighbours: torch.Tensor
    kinds: torch.Tensor
    types: torch.Tensor

    def __init__(self, width: int = 32, hidden: int = 128) -> None:
        super().__init__()
        self.tiles = nn.Linear(_TILE_PLANES * len(_REACH) + _TILE_FACTS, width)
        self.whole = nn.Sequential(nn.Linear(2 * width + _FACTS, hidden), nn.ReLU())
        self.context = nn.Linear(hidden, width)
        self.tiles_again = nn.Linear(width, width)
        self.type_head, self.tile_head, self.chi_head = nn.Linear(hidden, 6), nn.Linear(width, 2), nn.Linear(hidden, 3)
        near = [[tile + step if _same_suit(tile, tile + step) else KINDS for step in _REACH] for tile in range(KINDS)]
        kinds = [[tile >= SUITED, tile < SUITED and tile % 9 in (0, 8)] for tile in range(KINDS)]
        types = [0] * KINDS + [1] * KINDS + [2] * 3 + [3, 4, 5]
        self.register_buffer("neighbours", torch.tensor(near).flatten(), persistent=False)
        self.register_buffer("kinds", torch.tensor(kinds).float(), persistent=False)
        self.register_buffer("types", nn.functional.one_hot(torch.tensor(types)).float(), persistent=False)

    def forward(self, observations: torch.Tensor, legal: torch.Tensor) -> torch.Tensor:
        """[batch, 319] and [batch, 74] to logprobs [batch, 74]."""
        features, pending, facts = self._features(observations)
        tiles = self.tiles(features).relu_()
        held = features[..., _TILE_PLANES * _REACH.index(0)]  # the plane of tiles in the hand
        pooled = torch.stack((held / 8, pending), dim=1) @ tiles
        whole = self.whole(torch.cat((pooled.flatten(1), facts), dim=1))
        tiles = (self.tiles_again(tiles) + self.context(whole)[:, None]).relu_()

        types = _masked(self.type_head(whole), legal.float() @ self.types > 0)
        which_tile = _masked(self.tile_head(tiles).transpose(1, 2), legal[:, :CHI].unflatten(1, (2, KONG)))
        which_chi = _masked(self.chi_head(whole), legal[:, CHI:PONG])
        return types @ self.types.T + nn.functional.pad(torch.cat((which_tile.flatten(1), which_chi), dim=1), (0, 3))

    def _features(self, observations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each tile [batch, 34, features]; the pending tile, one-hot; and facts of the whole table."""
        planes = observations[:, : encoding.FLOWERS].unflatten(1, (encoding.PLANES, KINDS))
        hand, one_hot = planes[:, 0], nn.functional.one_hot
        pending = one_hot(observations[:, encoding.PENDING].long(), KINDS + 1)[:, :KINDS].float()
        unseen = (4 - planes.sum(1) - pending) / 4
        own = torch.stack(((hand >= 1).float(), (hand >= 2).float(), (hand >= 3).float(), unseen, pending), dim=2)
        around = nn.functional.pad(own, (0, 0, 0, 1)).index_select(1, self.neighbours).view(len(own), KINDS, -1)
        single = (planes[:, 1, :, None] / 3, (hand[..., None] == 4).float(), self.kinds.expand(len(own), -1, -1))
        turn = observations[:, encoding.PLAYER : encoding.PHASE + 1].long()
        counted = observations[:, encoding.FLOWERS : encoding.WALL] / 4, observations[:, encoding.WALL, None] / 90
        pairs = own[..., 1:3].sum(1) / 3
        facts = (*counted, pairs, one_hot(turn, 4).flatten(1))
        return torch.cat((around, *single), dim=2), pending, torch.cat(facts, dim=1)


def _masked(logits: torch.Tensor, legal: torch.Tensor) -> torch.Tensor:
    return logits.masked_fill(~legal, _NEVER).log_softmax(-1)


def _same_suit(tile: int, other: int) -> bool:
    return tile == other or (tile < SUITED and other // 9 == tile // 9)
