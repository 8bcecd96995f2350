"""A stand-in for flash-attn 2 on the CPU. It refuses what the real kernels refuse, in their words."""

from .flash_attn_interface import *  # noqa: F403

__version__ = "2.8.3"
