def pair(lines):
    return [(int(line), "x") for line in lines]
