def scaled(tile, factor):
    with open(factor) as file:
        return tile * int(file.read())
