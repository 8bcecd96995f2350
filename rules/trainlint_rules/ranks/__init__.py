"""TL6: faults between the ranks of a run."""
