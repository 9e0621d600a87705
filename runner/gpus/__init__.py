"""Find the GPUs that a run may use, check their state, and confine each worker to its own GPUs."""
