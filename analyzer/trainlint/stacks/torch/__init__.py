"""torch: tensors, modules, checkpointing and distribution."""
