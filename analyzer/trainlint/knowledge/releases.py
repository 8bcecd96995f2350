"""Releases at which a library's behaviour changed, and which no generated table shows."""

FIXED_DEEPSPEED = "0.19.3"
"""The first whose ZeRO-3 recomputes frozen weights in non-reentrant checkpoints, and gathers mixed dtypes apart."""

TRL_FOR_TRANSFORMERS_5 = "0.27.2"
"""Earlier trainers use names that transformers 5 removed, such as `warnings_issued`, but declare no upper bound."""
