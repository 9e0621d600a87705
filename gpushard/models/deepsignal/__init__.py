"""Call methylation with a deepsignal checkpoint, on any runtime.

Start at `caller`, the engine. The engine takes batches from `feature_feed` (for a file of features)
or from `read_feed` (for fast5 files), and passes them to `network`. `weights` folds a checkpoint
into the arrays that the network needs, and `folded` caches those arrays in a file.

`extractor` is the engine of `extract`. It has no network, and writes what `read_feed` yields.
"""
