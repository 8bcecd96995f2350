"""What every library's model shares: the state of a run, and logic on its facts."""
