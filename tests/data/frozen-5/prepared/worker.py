def letters(line):
    return list(line)


def count(records):
    return [str(len(record)) for record in records]
