def spans(columns):
    return [[{"span": [at, "x"]} for at in range(n % 3)] for n in columns["id"]]
