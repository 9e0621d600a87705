"""Images and volumes: their geometry, and one module for each format that holds them.

Start at `gpushard.formats.volume_files`, which opens or creates a volume in any format. `volume`
defines the types that all of these modules exchange.
"""
