def repeat(samples, times):
    return [(sample["txt"] + sample["cls"]).decode() * times for sample in samples]
