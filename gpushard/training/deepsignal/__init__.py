"""Train deepsignal's network on labelled feature rows.

Start at `task`. It takes its batches from `features`, for which `selection` decides which rows are
trained on and which are held out. `network` is the network in the form in which it is trained, and
`checkpoint` converts its weights from and to deepsignal's checkpoints. `setup` checks the flags in
the command's own process.
"""
