"""peft: adapters, and the models that it wraps."""
