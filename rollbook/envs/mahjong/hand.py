"""One seat's tiles. PyMahjongGB computes their fan and their distance to a win (the shanten number)."""

from rollbook.envs.mahjong.encoding import KINDS, NAMES, SUITED
from rollbook.errors import import_extra

scoring = import_extra("MahjongGB", "mahjong")

Meld = tuple[str, str, int]  # the kind, the middle tile and where it came from, in PyMahjongGB's format


class Hand:
    def __init__(self) -> None:
        self.counts = bytearray(KINDS)  # concealed tiles
        self.melded = bytearray(KINDS)  # tiles in melds
        self.shown = bytearray(KINDS)  # tiles in melds, except concealed kongs, which lie face down
        self.discards = bytearray(KINDS)  # discards that nobody claimed
        self.melds: list[Meld] = []
        self.flowers = 0
        self.names: list[str] = []  # the concealed tiles again, in PyMahjongGB's format
        self.distance = 0  # tiles to change before one more would win, as of the last `update_distance`

    def add(self, tile: int) -> None:
        self.counts[tile] += 1
        self.names.append(NAMES[tile])

    def take(self, tile: int) -> None:
        self.counts[tile] -= 1
        self.names.remove(NAMES[tile])

    def lay(self, tiles: list[int], face_up: bool = True) -> None:
        for tile in tiles:
            self.take(tile)
            self.melded[tile] += 1
            self.shown[tile] += face_up

    def update_distance(self) -> None:
        """Compute `distance`. The hand must be one tile short of a full one."""
        self.distance = scoring.MahjongShanten(tuple(self.melds), tuple(self.names))

    def runs_with(self, tile: int) -> list[int]:
        """Return the places (0, 1 or 2) that `tile` could take in a run with two tiles of this hand."""
        if tile >= SUITED:
            return []
        counts, rank = self.counts, tile % 9
        below, above = rank > 0 and counts[tile - 1], rank < 8 and counts[tile + 1]
        fits = (above and rank < 7 and counts[tile + 2], below and above, below and rank > 1 and counts[tile - 2])
        return [place for place in range(3) if fits[place]]

    def fan(self, tile: int, held: bool, *circumstances: int) -> int | None:
        """Return the fan of a win on `tile`, without flowers, or None if it is no win. A `held` tile is in the hand."""
        # Only the knitted hands and the thirteen orphans, which have one meld at most, win on a tile with no neighbour.
        if len(self.melds) > 1 and sum(self.counts[max(0, tile - 1) : tile + 2]) == held:
            return None
        names = self.names.copy()
        if held:
            names.remove(NAMES[tile])
        try:
            fans = scoring.MahjongFanCalculator(tuple(self.melds), tuple(names), NAMES[tile], 0, held, *circumstances)
        except TypeError as error:
            if str(error) != "ERROR_NOT_WIN":
                raise
            return None
        return sum(points for points, _ in fans)
