"""Which GPUs a run has, what state they are in, and how a worker is confined to its own."""
