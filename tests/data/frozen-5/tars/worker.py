def upper(samples):
    return [{"up": sample["txt"].upper()} for sample in samples]
