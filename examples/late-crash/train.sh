#!/usr/bin/env bash
torchrun --nproc_per_node 8 train.py \
    --output_dir out \
    --bf16 True \
    --max_steps 20000 \
    --eval_strategy steps --eval_steps 5000 \
    --save_steps 5000 \
    --metric_for_best_model accuracy
