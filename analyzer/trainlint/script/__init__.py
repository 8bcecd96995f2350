"""A partial evaluator for Python. It follows what the files decide, keeps the rest unknown, and runs nothing."""
