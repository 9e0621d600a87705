def measure(lines):
    return [(f"{line}\n", len(line) or None) for line in lines]
