"""What inputs and loaded workers offer each other, so that neither imports the other.

An input is a `source.Source`, which gives batches. A model or Python function is wrapped in an
`engine.Engine`, which turns batches into results. `columns` is how a model reads a table.
"""
