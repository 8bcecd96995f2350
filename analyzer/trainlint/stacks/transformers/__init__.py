"""transformers: configs, models, arguments and Trainer."""
