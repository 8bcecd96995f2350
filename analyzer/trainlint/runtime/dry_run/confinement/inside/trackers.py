"""Switch trackers off by their own switches, and skip uploads, so that a script that uses them runs on."""

from __future__ import annotations

import os

_SWITCHES = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}


def install() -> None:
    os.environ.update(_SWITCHES)
