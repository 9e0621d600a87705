"""Files that are named by URL, such as the objects of an S3 bucket.

Start at `files`, where a `RemoteFile` is one version of an object. `streams` reads such a file by
range, `stores` makes every call to fsspec, and `urls` checks the names that users give.
"""
