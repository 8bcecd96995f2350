"""From a plan to a `Run`: starts the program, and sums up what it did."""
