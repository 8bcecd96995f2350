"""TL7: faults in a training loop that the script writes itself. Most raise nothing."""
