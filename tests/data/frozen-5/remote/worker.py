def double(columns):
    return {"twice": 2 * columns["id"]}
