"""What systemd runs each time that it starts a card's daemon: the ledger's cards and slices are put back."""

import logging
from pathlib import Path

from vnpu.logs import writing
from vnpu.manager import state_folder
from vnpu.manager.core import Manager


def main(state: str) -> None:
    if not Path(state).exists():
        raise SystemExit(f"The state folder {state} is gone, so the card serves nothing.")
    logging.basicConfig(format="%(message)s")
    writing.keep_in(Path(state), "vnpu-revival")
    manager = Manager(state_folder.find(Path(state)))
    manager.recovery.revive()
