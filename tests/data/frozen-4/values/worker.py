def pair(lines):
    return [[int(line), int(line) / 2] for line in lines]
