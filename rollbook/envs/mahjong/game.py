"""The rules: one deal of four-player Mahjong with 144 tiles, scored by the Chinese Official fan."""

import random

import numpy as np

from rollbook.envs.mahjong import encoding
from rollbook.envs.mahjong.encoding import ACTIONS, CHI, CLAIM, KINDS, KONG, NAMES, NO_TILE, PASS, PONG, ROB, TURN, WIN
from rollbook.envs.mahjong.hand import Hand

_COUNT_TO_FLAG = bytes([0, *[1] * 255])  # a table for `bytes.translate`
_NO_OTHER_ACTION = bytes(ACTIONS - KINDS)


class Game:
    """One deal of Mahjong. `seat` is the seat that acts next, until the game is `over`. Seat 0 is the dealer.

    Only a seat that can claim a discard is asked. At the end, `winner` is the winning seat, or None after a draw, and
    `fan` is the score of its hand. Flowers count towards `fan`, but not towards `min_fan`.
    """

    def __init__(self, seed: int | str = 0, min_fan: int = 0) -> None:
        self._wall = list(encoding.TILES)  # Tiles are drawn from its end, and replacements from its start.
        random.Random(seed).shuffle(self._wall)
        self.hands = [Hand() for _ in range(4)]
        self.seat = 0
        self._turn_seat = 0  # It differs from `seat` while other seats are asked for their claims.
        self.phase, self.pending = TURN, NO_TILE
        self.over, self.fan = False, 0
        self.winner: int | None = None
        self.moves: list[list[str]] = [[], [], [], []]  # what each seat drew and did
        self.pongs = [0, 0, 0, 0]
        self._min_fan = min_fan
        self._legal = bytearray(ACTIONS)
        self._fans: dict[int, int] = {}  # the fan of each seat's win that is on offer
        self._unasked: list[tuple[int, bytearray]] = []  # seats that may still claim, with their legal actions
        self._claims: list[tuple[int, int]] = []  # seats that have answered, with their actions
        for hand, moves in zip(self.hands, self.moves, strict=True):
            for _ in range(13):
                self._draw(hand, -1)
            hand.update_distance()
            moves.append(f"dealt {' '.join(sorted(hand.names))}")
        self._begin_turn(0, after_kong=False)

    def legal(self) -> np.ndarray:
        """Return the mask of the actions that `seat` may play, as bool [74]."""
        return np.frombuffer(bytes(self._legal), np.bool_)

    def observe(self) -> np.ndarray:
        """Return what `seat` can see, as uint8 [319]. `encoding.py` describes the layout."""
        me, right, across, left = self.hands[self.seat :] + self.hands[: self.seat]
        tiles = (me.counts, me.melded, right.shown, across.shown, left.shown)
        discards = (me.discards, right.discards, across.discards, left.discards)
        flowers = (me.flowers, right.flowers, across.flowers, left.flowers)
        meld_counts = (len(me.melds), len(right.melds), len(across.melds), len(left.melds))
        table = (len(self._wall), (self._turn_seat - self.seat) % 4, self.phase, self.pending, self.seat)
        return np.frombuffer(b"".join((*tiles, *discards, bytes(flowers + meld_counts + table))), np.uint8)

    def play(self, action: int) -> None:
        """Play an action for `seat`. Raise ValueError if the action is not legal."""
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
            hand.update_distance()
            self._offer(action, CLAIM)
        elif hand.counts[tile := action - KONG] == 4:
            hand.lay([tile] * 4, face_up=False)
            hand.melds.append(("GANG", NAMES[tile], 0))
            self._begin_turn(self.seat, after_kong=True)
        else:
            hand.take(tile)
            hand.update_distance()
            self._offer(tile, ROB)

    def _draw(self, hand: Hand, end: int) -> int | None:
        """Draw a tile into the hand, setting aside and replacing flowers. Return None if the wall is exhausted."""
        while self._wall:
            if (tile := self._wall.pop(end)) < KINDS:
                hand.add(tile)
                return tile
            hand.flowers += 1
            end = 0
        return None

    def _pass_turn_to(self, seat: int) -> None:
        self.seat = self._turn_seat = seat
        self.phase, self.pending = TURN, NO_TILE

    def _begin_turn(self, seat: int, after_kong: bool) -> None:
        hand = self.hands[seat]
        if after_kong:
            hand.update_distance()
        self._pass_turn_to(seat)
        if (tile := self._draw(hand, 0 if after_kong else -1)) is None:
            self._end(None)
            return
        self.moves[seat].append(f"draw {NAMES[tile]}")
        self._legal = legal = hand.counts.translate(_COUNT_TO_FLAG) + _NO_OTHER_ACTION
        legal[WIN] = self._can_win(seat, tile, drawn=True, about_kong=after_kong)
        if self._wall and (hand.melds or 4 in hand.counts):
            pongs = [NAMES.index(name) for kind, name, _ in hand.melds if kind == "PENG"]
            fours = [kind for kind in range(KINDS) if hand.counts[kind] == 4] if 4 in hand.counts else []
            for kind in pongs + fours:
                legal[KONG + kind] = hand.counts[kind] > 0

    def _can_win(self, seat: int, tile: int, drawn: bool, about_kong: bool) -> bool:
        if (hand := self.hands[seat]).distance:
            return False
        visible = sum(other.shown[tile] + other.discards[tile] for other in self.hands)
        is_last_of_kind = self.phase != ROB and visible == 3
        if (fan := hand.fan(tile, drawn, is_last_of_kind, about_kong, not self._wall, seat, 0)) is None:
            return False
        self._fans[seat] = fan + hand.flowers
        return fan >= self._min_fan

    def _offer(self, tile: int, phase: int) -> None:
        """Let the other seats claim a tile. The last discard, or a tile added to a pong, can only be claimed to win."""
        self.phase, self.pending, self._claims = phase, tile, []
        can_meld = phase == CLAIM and bool(self._wall)
        for offset in (3, 2, 1):  # Seats are asked from the end of the list.
            seat = (self._turn_seat + offset) % 4
            hand, options = self.hands[seat], []
            if can_meld and hand.counts[tile] > 1:
                options = [PONG, KONG + tile] if hand.counts[tile] == 3 else [PONG]
            if can_meld and offset == 1:
                options += [CHI + place for place in hand.runs_with(tile)]
            if self._can_win(seat, tile, drawn=False, about_kong=phase == ROB):
                options.append(WIN)
            if options:
                legal = bytearray(ACTIONS)
                for action in (*options, PASS):
                    legal[action] = 1
                self._unasked.append((seat, legal))
        self._ask_next()

    def _ask_next(self) -> None:
        """Ask the next seat for its claim, or resolve the claims once all have answered.

        No seat sees the others' claims. A win beats a pong or kong, which beats a chi. Ties go by the order of play.
        """
        if self._unasked:
            self.seat, self._legal = self._unasked.pop()
            return
        seat, action = min(self._claims, key=lambda claim: _claim_priority(claim[1]), default=(0, PASS))
        for other, claim in self._claims:
            if claim != PASS and other != seat:
                self.moves[other][-1] += ", overruled"
        tile, giver = self.pending, self.hands[self._turn_seat]
        if action == WIN:
            self.hands[seat].add(tile)
            self._end(seat)
        elif action != PASS:
            self._meld(seat, action)
        elif self.phase == CLAIM:
            giver.discards[tile] += 1
            self._begin_turn((self._turn_seat + 1) % 4, after_kong=False)
        else:
            giver.add(tile)
            giver.lay([tile])
            giver.melds = [("GANG", *meld[1:]) if meld[:2] == ("PENG", NAMES[tile]) else meld for meld in giver.melds]
            self._begin_turn(self._turn_seat, after_kong=True)

    def _meld(self, seat: int, action: int) -> None:
        hand, tile = self.hands[seat], self.pending
        hand.add(tile)
        self.pongs[seat] += action == PONG
        if CHI <= action < PONG:
            first = tile - (action - CHI)
            hand.lay([first, first + 1, first + 2])
            hand.melds.append(("CHI", NAMES[first + 1], action - CHI + 1))
        else:
            hand.lay([tile] * (3 if action == PONG else 4))
            hand.melds.append(("PENG" if action == PONG else "GANG", NAMES[tile], (seat - self._turn_seat) % 4))
        if action < CHI:
            self._begin_turn(seat, after_kong=True)
        else:
            self._pass_turn_to(seat)
            self._legal = hand.counts.translate(_COUNT_TO_FLAG) + _NO_OTHER_ACTION

    def _end(self, winner: int | None) -> None:
        self.over, self.winner = True, winner
        self.pending, self._legal = NO_TILE, bytearray(ACTIONS)
        if winner is not None:
            self.fan = self._fans[winner]
            self.hands[winner].distance = -1


def _claim_priority(action: int) -> int:
    return {WIN: 0, PASS: 3}.get(action, 2 if CHI <= action < PONG else 1)
