"""TL3: DeepSpeed and FSDP."""
