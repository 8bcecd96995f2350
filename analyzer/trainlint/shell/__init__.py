"""An abstract interpreter for shell scripts, SLURM scripts and Makefiles. It never executes anything."""
