"""TL5: exceptions that the files make certain."""
