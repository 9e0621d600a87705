def double(columns):
    return {"twice": [[x, x][: x % 3] for x in columns["x"]]}
