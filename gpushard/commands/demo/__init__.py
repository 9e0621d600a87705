"""`gpushard demo`: the whole job on simulated nanopore features. Start at `tour`."""
