"""Trainers whose launch is known, though what they do is not modelled."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple


class Trainer(NamedTuple):
    entry: str
    """A pattern for the modules or scripts that train."""
    flag: str
    """A pattern for the start of a setting that only it takes. This tells a fork's own entry point."""
    model: tuple[str, ...]
    """The settings that may name the model."""
    workers: tuple[tuple[str, ...], ...] = ()
    """Under Ray: the settings whose product is the number of training processes, each in all its spellings."""


TRAINERS = {
    # trainer/main_ppo.py, trainer/sft_trainer.py and trainer/config of verl 0.9.1, and the names in 0.1.
    "verl": Trainer(
        r"verl[./]trainer[./](?:main_(?!eval|gen)\w+|\w+_trainer\w*)|recipe[./][\w./]+[./]main_(?!eval|gen)\w+",
        r"\+{0,2}actor_rollout_ref\.actor\.",
        ("actor_rollout_ref.model.path", "model.partial_pretrain", "model.path"),
        (("trainer.nnodes",), ("trainer.n_gpus_per_node",)),
    ),
    # cli/train_ppo_ray.py and cli/train_sft.py of OpenRLHF 0.11.2, and the names from before flags had dots.
    "OpenRLHF": Trainer(
        r"openrlhf[./]cli[./]train_\w+",
        r"--actor[._]num_gpus_per_node",
        ("actor.model_name_or_path", "model.model_name_or_path", "pretrain"),
        (("actor.num_nodes", "actor_num_nodes"), ("actor.num_gpus_per_node", "actor_num_gpus_per_node")),
    ),
    # recipes/configs of torchtune 0.6.1. It is started by `tune run`.
    "torchtune": Trainer("(?!)", "(?!)", ("checkpointer.checkpoint_dir",)),
}


def trainer_started_by(target: str, arguments: Sequence[str]) -> str | None:
    for name, trainer in TRAINERS.items():
        is_entry = re.search(rf"(?:^|/)(?:{trainer.entry})(?:\.py)?$", target)
        if is_entry or any(re.match(trainer.flag, word) for word in arguments):
            return name
    return None
