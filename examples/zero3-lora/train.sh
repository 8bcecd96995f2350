#!/usr/bin/env bash
torchrun --nproc_per_node 2 train.py \
    --deepspeed ds_config.json \
    --output_dir out \
    --bf16 True
