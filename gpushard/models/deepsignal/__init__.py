"""deepsignal's network on any runtime: from its checkpoints and features to its calls.

Start at `caller`. It takes batches from `feature_feed` or `read_feed`, and gives them to `network`.
`weights` folds a checkpoint for that, and `folded` keeps what it made.
"""
