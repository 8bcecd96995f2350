"""TL0 and TL4: whether the run can start, by its files, command and pins."""
