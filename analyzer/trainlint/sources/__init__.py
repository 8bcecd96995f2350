"""One reader per file format, each giving values with positions. Nothing here knows about training."""
