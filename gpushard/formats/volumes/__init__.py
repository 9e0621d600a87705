"""Images and volumes: their geometry, and a module for each format that holds them.

`files` opens or creates a volume in any format. `volume` has the values that it takes and gives.
"""
