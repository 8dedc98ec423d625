"""The two ways of losing a host, which call for different things."""

from vnpu.model.errors import NotReady


class Unreachable(NotReady):
    """Nothing was started there, so another way or another host may be tried."""


class Lost(NotReady):
    """It went silent in the middle of a command."""
