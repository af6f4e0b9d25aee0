"""The rules: one deal of four-player Mahjong with 144 tiles, scored by the Chinese Official fan."""

import random

import numpy as np

from rollbook.envs.mahjong import encoding
from rollbook.envs.mahjong.encoding import ACTIONS, CHI, CLAIM, KINDS, KONG, NAMES, NO_TILE, PASS, PONG, ROB, TURN, WIN
from rollbook.envs.mahjong.hand import Hand

_ANY = bytes([0, *[1] * 255])  # turns counts into flags
_NO_OTHER_ACTION = bytes(ACTIONS - KINDS)


class Game:
    """`seat` is to act, until the game is `over`. Seat 0 deals. Only a seat that can claim a discard is asked.

    Flowers count towards `fan`, but not towards `min_fan`.
    """

    def __init__(self, seed: int | str = 0, min_fan: int = 0) -> None:
        self._wall = list(encoding.TILES)  # drawn from its end; replacements come from its start
        random.Random(seed).shuffle(self._wall)
        self.hands = [Hand() for _ in range(4)]
        self.seat = self._player = 0  # who is asked, and whose turn it is
        self.phase, self.pending = TURN, NO_TILE
        self.over, self.fan = False, 0
        self.winner: int | None = None
        self.moves: list[list[str]] = [[], [], [], []]  # what each seat drew and did
        self.pongs = [0, 0, 0, 0]
        self._min_fan, self._legal = min_fan, bytearray(ACTIONS)
        self._fans: dict[int, int] = {}  # of the wins that are on offer
        self._unasked: list[tuple[int, bytearray]] = []
        self._claims: list[tuple[int, int]] = []
        for hand, moves in zip(self.hands, self.moves, strict=True):
            for _ in range(13):
                self._draw(hand, -1)
            hand.settle()
            moves.append(f"dealt {' '.join(sorted(hand.names))}")
        self._begin_turn(0, after_kong=False)

    def legal(self) -> np.ndarray:
        """bool [74]: what `seat` may do."""
        return np.frombuffer(bytes(self._legal), np.bool_)

    def observe(self) -> np.ndarray:
        """uint8 [319]: what `seat` may see, laid out as `codes` says."""
        a, b, c, d = self.hands[self.seat :] + self.hands[: self.seat]
        planes = (a.counts, a.melded, b.shown, c.shown, d.shown, a.discards, b.discards, c.discards, d.discards)
        seats = (a.flowers, b.flowers, c.flowers, d.flowers, len(a.melds), len(b.melds), len(c.melds), len(d.melds))
        facts = (len(self._wall), (self._player - self.seat) % 4, self.phase, self.pending, self.seat)
        return np.frombuffer(b"".join((*planes, bytes(seats + facts))), np.uint8)

    def play(self, action: int) -> None:
        if not (0 <= action < ACTIONS and self._legal[action]):
            raise ValueError(f"seat {self.seat} may not play action {action} now")
        self.moves[self.seat].append(encoding.describe(action, self.pending))
        hand = self.hands[self.seat]
        if self.phase != TURN:
            self._claims.append((self.seat, action))
            self._ask_next()
        elif action == WIN:
            self._end(self.seat)
        elif action < KONG:
            hand.take(action)
            hand.settle()
            self._offer(action, CLAIM)
        elif hand.counts[tile := action - KONG] == 4:
            hand.lay([tile] * 4, face_up=False)
            hand.melds.append(("GANG", NAMES[tile], 0))
            self._begin_turn(self.seat, after_kong=True)
        else:
            hand.take(tile)
            hand.settle()
            self._offer(tile, ROB)

    def _draw(self, hand: Hand, end: int) -> int | None:
        """Flowers are set aside and replaced. None: the wall is exhausted."""
        while self._wall:
            if (tile := self._wall.pop(end)) < KINDS:
                hand.add(tile)
                return tile
            hand.flowers, end = hand.flowers + 1, 0
        return None

    def _begin_turn(self, seat: int, after_kong: bool) -> None:
        hand = self.hands[seat]
        if after_kong:
            hand.settle()
        self.seat, self._player, self.phase, self.pending = seat, seat, TURN, NO_TILE
        if (tile := self._draw(hand, 0 if after_kong else -1)) is None:
            self._end(None)
            return
        self.moves[seat].append(f"draw {NAMES[tile]}")
        self._legal = legal = hand.counts.translate(_ANY) + _NO_OTHER_ACTION
        legal[WIN] = self._can_win(seat, tile, True, after_kong)
        if self._wall and (hand.melds or 4 in hand.counts):
            pongs = [NAMES.index(name) for kind, name, _ in hand.melds if kind == "PENG"]
            fours = [kind for kind in range(KINDS) if hand.counts[kind] == 4] if 4 in hand.counts else []
            for kind in pongs + fours:
                legal[KONG + kind] = hand.counts[kind] > 0

    def _can_win(self, seat: int, tile: int, drawn: bool, about_kong: bool) -> bool:
        if (hand := self.hands[seat]).distance:
            return False
        a, b, c, d = self.hands
        shown = a.shown[tile] + b.shown[tile] + c.shown[tile] + d.shown[tile]
        discarded = a.discards[tile] + b.discards[tile] + c.discards[tile] + d.discards[tile]
        last_of_its_kind = self.phase != ROB and shown + discarded == 3
        if (fan := hand.fan(tile, drawn, last_of_its_kind, about_kong, not self._wall, seat, 0)) is None:
            return False
        self._fans[seat] = fan + hand.flowers
        return fan >= self._min_fan

    def _offer(self, tile: int, phase: int) -> None:
        """The last discard, and a tile that is added to a pong, can be claimed only to win."""
        self.phase, self.pending, self._claims = phase, tile, []
        melding = phase == CLAIM and bool(self._wall)
        for distance in (3, 2, 1):  # asked from the list's end
            seat = (self._player + distance) % 4
            hand, options = self.hands[seat], []
            if melding and hand.counts[tile] > 1:
                options = [PONG, KONG + tile] if hand.counts[tile] == 3 else [PONG]
            if melding and distance == 1:
                options += [CHI + place for place in hand.runs_with(tile)]
            if self._can_win(seat, tile, False, phase == ROB):
                options.append(WIN)
            if options:
                legal = bytearray(ACTIONS)
                for action in (*options, PASS):
                    legal[action] = 1
                self._unasked.append((seat, legal))
        self._ask_next()

    def _ask_next(self) -> None:
        """Each decides unaware of the others. A win beats a pong or kong, which beats a chi. Ties go in turn."""
        if self._unasked:
            self.seat, self._legal = self._unasked.pop()
            return
        seat, action = min(self._claims, key=lambda claim: _rank(claim[1]), default=(0, PASS))
        for other, claim in self._claims:
            if claim != PASS and other != seat:
                self.moves[other][-1] += ", overruled"
        tile, giver = self.pending, self.hands[self._player]
        if action == WIN:
            self.hands[seat].add(tile)
            self._end(seat)
        elif action != PASS:
            self._meld(seat, action)
        elif self.phase == CLAIM:
            giver.discards[tile] += 1
            self._begin_turn((self._player + 1) % 4, after_kong=False)
        else:
            giver.add(tile)
            giver.lay([tile])
            giver.melds = [("GANG", *meld[1:]) if meld[:2] == ("PENG", NAMES[tile]) else meld for meld in giver.melds]
            self._begin_turn(self._player, after_kong=True)

    def _meld(self, seat: int, action: int) -> None:
        hand, tile, source = self.hands[seat], self.pending, (seat - self._player) % 4
        hand.add(tile)
        self.pongs[seat] += action == PONG
        if CHI <= action < PONG:
            first = tile - (action - CHI)
            hand.lay([first, first + 1, first + 2])
            hand.melds.append(("CHI", NAMES[first + 1], action - CHI + 1))
        else:
            hand.lay([tile] * (3 if action == PONG else 4))
            hand.melds.append(("PENG" if action == PONG else "GANG", NAMES[tile], source))
        if action < CHI:
            self._begin_turn(seat, after_kong=True)
        else:
            self.seat, self._player, self.phase, self.pending = seat, seat, TURN, NO_TILE
            self._legal = hand.counts.translate(_ANY) + _NO_OTHER_ACTION

    def _end(self, winner: int | None) -> None:
        self.over, self.winner, self.pending, self._legal = True, winner, NO_TILE, bytearray(ACTIONS)
        if winner is not None:
            self.fan, self.hands[winner].distance = self._fans[winner], -1


def _rank(action: int) -> int:
    return {WIN: 0, PASS: 3}.get(action, 2 if CHI <= action < PONG else 1)
