"""TL1: activation checkpointing."""
