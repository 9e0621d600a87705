def inverse(lines):
    return [12 // (int(line) - 12) for line in lines]
