"""DeepSpeed: its engine, and its configs."""
