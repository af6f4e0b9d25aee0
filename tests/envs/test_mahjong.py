"""The rules, the network and the rewards."""

import copy
import functools
import random
import re
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollbook.envs.mahjong import Game, encoding
from rollbook.envs.mahjong.encoding import CHI, CLAIM, KONG, NAMES, PASS, PONG, ROB, WIN
from rollbook.envs.mahjong.hand import Hand
from rollbook.envs.mahjong.network import Network
from rollbook.envs.mahjong.workflow import Mahjong, greedy

SCATTERED = "W1 W4 W7 B1 B4 B7 T1 T4 T7 F1 F2 F3 F4"


def options(game):
    return np.flatnonzero(game.legal()).tolist()


def states(seed):
    """A deal between players who mostly know what they do and like kongs, so that all kinds of moves come up."""
    game, rng = Game(seed), random.Random(seed)
    while not game.over:
        yield game
        kongs = [action for action in options(game) if KONG <= action < CHI]
        game.play(kongs[0] if kongs else greedy(game, rng) if rng.random() < 0.7 else rng.choice(options(game)))
    yield game


def arranged(*hands, wall="J3 J3 J3 J2 J2 J2", min_fan=0):
    """Seat 0 has just drawn the first tile of `wall`."""
    game = Game(0, min_fan)
    game.hands = [Hand() for _ in range(4)]
    for hand, names in zip(game.hands, [*hands, *[SCATTERED] * 3], strict=False):
        for name in names.split():
            hand.add(NAMES.index(name))
        hand.update_distance()
    game._wall = [34 if name == "flower" else NAMES.index(name) for name in reversed(wall.split())]
    game._begin_turn(0, after_kong=False)
    return game


@functools.cache
def makes_sets_and_a_pair(counts, pair=False):
    if not any(counts):
        return pair
    first = next(tile for tile, count in enumerate(counts) if count)
    shapes = [
        [first] * 3,
        *([[first] * 2] * (not pair)),
        *([[first, first + 1, first + 2]] * (first < 27 and first % 9 < 7)),
    ]
    rests = ((tuple(count - shape.count(tile) for tile, count in enumerate(counts)), shape) for shape in shapes)
    return any(min(rest) >= 0 and makes_sets_and_a_pair(rest, pair or len(shape) == 2) for rest, shape in rests)


@given(st.integers(0, 2**32))
def test_tiles_are_conserved_and_every_hand_has_its_size(seed):
    for game in states(seed):
        tiles = Counter(min(tile, 34) for tile in [*game._wall, *[game.pending] * (game.pending != encoding.NO_TILE)])
        for hand in game.hands:
            tiles.update({tile: hand.counts[tile] + hand.melded[tile] + hand.discards[tile] for tile in range(34)})
            tiles[34] += hand.flowers
            assert Counter(hand.names) == {NAMES[tile]: count for tile, count in enumerate(hand.counts) if count}
        assert tiles == dict.fromkeys(range(34), 4) | {34: 8}
        mover = game.winner if game.over else game.seat if game.phase == encoding.TURN else None
        assert [len(hand.names) + 3 * len(hand.melds) for hand in game.hands] == [13 + (s == mover) for s in range(4)]


@pytest.mark.parametrize("seed", range(6))
def test_every_legal_action_plays_and_no_other_does(seed):
    for game in states(seed):
        for action in range(-1, encoding.ACTIONS + 1):
            if action in options(game):
                copy.deepcopy(game).play(action)
            else:
                with pytest.raises(ValueError, match="may not play"):
                    game.play(action)
        assert game.over != bool(options(game))


def test_a_win_is_offered_for_every_plain_winning_hand_and_all_kinds_of_move_occur():
    seen = Counter()
    for game in (state for seed in range(150) for state in states(seed)):
        if game.over:
            seen.update(move.split()[0] + " by" * (" by " in move) for moves in game.moves for move in moves)
            seen["exhausted"] += game.winner is None
        elif game.phase != encoding.TURN or game.moves[game.seat][-1].startswith("draw"):
            counts = tuple(count + (tile == game.pending) for tile, count in enumerate(game.hands[game.seat].counts))
            seven_pairs = sum(count // 2 for count in counts) == 7
            knitted = sum(counts) == 14 and max(counts) == 1  # fourteen single tiles may win too
            assert knitted or (WIN in options(game)) == (makes_sets_and_a_pair(counts) or seven_pairs)
    assert all(seen[kind] for kind in ("chi", "pong", "kong", "pass", "win", "win by", "exhausted"))


@given(st.integers(0, 2**32))
def test_a_seat_sees_nothing_of_other_hands_or_of_the_wall(seed):
    *_, game = (copy.deepcopy(state) for _, state in zip(range(1 + seed % 20), states(seed), strict=False))
    before = game.observe()
    game._wall.reverse()
    for hand in (hand for seat, hand in enumerate(game.hands) if seat != game.seat):
        hand.counts, hand.melded, hand.names, hand.distance = hand.counts[::-1], hand.melded[::-1], [], 9
    assert np.array_equal(game.observe(), before) and len(before) == encoding.OBSERVATION
    assert bytes(before[:34]) == game.hands[game.seat].counts and before[encoding.WALL] == len(game._wall)


RUN, PAIR = "W2 W3 B1 B4 B7 T1 T4 T7 F1 F2 F3 F4 J1", "W1 W1 B2 B5 B8 T2 T5 T8 F1 F2 F3 F4 J1"
READY = "W2 W3 B1 B2 B3 T4 T5 T6 T7 T8 T9 B9 B9"


@pytest.mark.parametrize(
    ("answers", "mover", "winner"),
    [([CHI, PONG, WIN], None, 3), ([CHI, PONG, PASS], 2, None), ([CHI, PASS, PASS], 1, None), ([PASS] * 3, 1, None)],
)
def test_a_win_beats_a_pong_and_a_pong_beats_a_chi(answers, mover, winner):
    game = arranged(SCATTERED, RUN, PAIR, READY)
    game.play(NAMES.index("W1"))
    for seat, answer, offered in zip((1, 2, 3), answers, (CHI, PONG, WIN), strict=True):
        assert (game.seat, game.phase, options(game)) == (seat, CLAIM, [offered, PASS])  # only the next seat may chi
        game.play(answer)
    assert (None if game.over else game.seat, game.winner) == (mover, winner)
    assert (game.pongs[2], "overruled" in game.moves[1][-1]) == (mover == 2, mover != 1)


def test_of_two_winners_the_nearer_one_wins():
    game = arranged(SCATTERED, SCATTERED, READY, READY)
    for action in (NAMES.index("W1"), WIN, WIN):
        game.play(action)
    assert game.winner == 2


def test_a_concealed_kong_lies_face_down_and_replacements_come_from_the_walls_far_end():
    game = arranged("W9 W9 W9 W2 W3 B1 B2 B3 T4 T5 T6 B9 B9", wall="W9 J3 J3 W4 flower")
    game.play(KONG + NAMES.index("W9"))
    assert (game.hands[0].flowers, game.moves[0][-1], sum(game.hands[0].shown)) == (1, "draw W4", 0)
    game.play(WIN)
    assert game.fan == 8 + 4 + 2 + 1 + 1 + 1  # replacement tile, concealed hand and kong, terminals, no honours, flower


def test_a_tile_that_is_added_to_a_pong_can_be_robbed():
    game = arranged(SCATTERED, SCATTERED.replace("W1", "W9"), PAIR, READY, wall="J3 J3 J3 J2 W1 J2")
    for action in (NAMES.index("W1"), PONG, PASS, NAMES.index("J1"), *[NAMES.index(n) for n in ("J3", "J3", "J2")]):
        game.play(action)
    game.play(KONG + NAMES.index("W1"))
    assert (game.seat, game.phase, options(game)) == (3, ROB, [WIN, PASS])
    game.play(WIN)
    assert game.fan >= 8


def test_a_minimum_fan_bars_a_cheap_win_and_the_last_discard_cannot_be_melded():
    game = arranged(SCATTERED, RUN, PAIR, READY, wall="J3", min_fan=30)
    game.play(NAMES.index("W1"))
    assert (game.over, game.winner) == (True, None)


def test_an_actions_logprob_sums_the_heads_that_it_uses():
    torch.manual_seed(0)
    network, heads = Network(), {}
    for name in ("type_head", "tile_head", "chi_head"):
        getattr(network, name).register_forward_hook(lambda _, __, output, name=name: heads.update({name: output[0]}))

    def kind(action):
        return sum(action >= start for start in (KONG, CHI, PONG, WIN, PASS))

    def logit(action):
        return (
            heads["chi_head"][action - CHI] if kind(action) == 2 else heads["tile_head"][action % 34, kind(action) % 2]
        )

    for game in (state for seed in range(3) for state in states(seed) if not state.over):
        logprobs, legal = (
            network(torch.tensor(game.observe()[None]).float(), torch.tensor(game.legal()[None]))[0],
            options(game),
        )
        for action in legal:
            types, alike = (
                heads["type_head"],
                torch.stack([logit(other) for other in legal if kind(other) == kind(action)]),
            )
            expected = (
                types[kind(action)] - types[list({*map(kind, legal)})].logsumexp(0) + logit(action) - alike.logsumexp(0)
            )
            assert logprobs[action].item() == pytest.approx(expected.item(), abs=1e-5)
        assert logprobs[legal].exp().sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_each_reward_is_a_setting(seed):
    deal = Mahjong(fan_reward=2, closest_bonus=5, pong_bonus=0.5, closer_reward=3).new_game(seed)
    game, rng, steps = deal._game, random.Random(0), Counter()
    at_first = [hand.distance for hand in game.hands]
    while deal.turn():
        steps.update(deal.play(deal.bot("greedy" if seed % 2 else "random", rng)))
    distances = [hand.distance for hand in game.hands]
    for seat in range(4):
        assert steps[seat] == 3 * (at_first[seat] - distances[seat])
        assert deal.outcome(seat) == {
            "fan": pytest.approx(2 * game.fan * (1 if deal.won(seat) else -1 / 3)),
            "closest": 5 * (game.winner is None and distances[seat] == min(distances)),
            "pong": 0.5 * len(re.findall(r"; pong \w+;", deal.log(seat))),
        }
