"""`report`: one self-contained HTML page about a job.

Start at `page`, which fills in page.html. `timeline` arranges the job's history by GPU, `diagnosis`
finds what limited the speed, and `charts` draws.
"""
