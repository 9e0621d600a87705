"""The commands of a methylation study, apart from `train` and `run`.

`extract` is a `run` with a worker of its own. `frequency` and `evaluate` have no job folder. They
aggregate calls with DuckDB, and `tables` checks and writes their outputs.
"""
