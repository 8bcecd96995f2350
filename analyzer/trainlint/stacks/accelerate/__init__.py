"""accelerate: what its launcher's settings become."""
