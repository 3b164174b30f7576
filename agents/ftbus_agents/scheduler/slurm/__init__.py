"""The Slurm back end. `backend` and `programs` do the I/O, and the other modules are pure."""
