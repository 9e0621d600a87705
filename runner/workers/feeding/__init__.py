"""Keep a loaded worker supplied with batches.

Start at `feed`, which turns a shard into batches in the reading thread. It uses `preparers` and
`prepared_batches` for --prepare, and `budget` for --batch-budget. `computing` calls the worker in
the main thread, with the help of `batch_size` and `bad_records`. `input_order` puts sorted results
back in order. `pipeline` joins the threads.
"""
