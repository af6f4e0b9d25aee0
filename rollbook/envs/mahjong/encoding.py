"""The integer encoding of Mahjong's tiles, actions and observations."""

# These are PyMahjongGB's names for characters, dots and bamboos 1 to 9, four winds and three dragons.
# A tile is an index into them, and the eight flowers are numbered after them.
NAMES = (
    *(f"{suit}{rank}" for suit in "WBT" for rank in range(1, 10)),
    *("F1", "F2", "F3", "F4", "J1", "J2", "J3"),
)
KINDS, SUITED = 34, 27
TILES = (*(kind for kind in range(KINDS) for _ in range(4)), *range(KINDS, KINDS + 8))

# An action is one of these offsets. DISCARD and KONG add a tile, and CHI adds the claimed tile's place in its run.
DISCARD, KONG, CHI, PONG, WIN, PASS, ACTIONS = 0, 34, 68, 71, 72, 73, 74

# The phases are a player's own turn, a claim on a discard, and a claim on the tile that another player adds to a pong.
TURN, CLAIM, ROB = 0, 1, 2

# An observation is a byte array. Nine planes count tiles by kind: the hand, four seats' melds and four seats' discards.
# Then come four seats' flowers and numbers of melds. Seats start with the observer's own and follow the order of play.
PLANES = 9
FLOWERS, MELD_COUNTS = 306, 310
WALL, PLAYER, PHASE, PENDING, WIND, OBSERVATION = 314, 315, 316, 317, 318, 319
NO_TILE = KINDS


def describe(action: int, pending: int) -> str:
    """Return an action as text for the game's log. `pending` is the tile that is on offer, or NO_TILE."""
    if action < CHI:
        return f"{'discard' if action < KONG else 'kong'} {NAMES[action % KINDS]}"
    if action < PONG:
        return f"chi {NAMES[pending]} in {' '.join(NAMES[pending - (action - CHI) :][:3])}"
    verb = {PONG: "pong", WIN: "win on", PASS: "pass on"}[action]
    return "win by self-draw" if pending == NO_TILE else f"{verb} {NAMES[pending]}"
