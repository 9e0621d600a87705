def double(tile):
    return 2 * tile
