"""The interfaces between inputs and loaded workers, so that neither side imports the other.

An input is a `source.Source`, which yields batches. A model or a Python function is wrapped in an
`engine.Engine`, which turns batches into results. A model reads a table through `columns.Columns`.
"""
