"""A plain implementation of `gpushard frequency`, with a dictionary, to compare it against."""


def plain(calls, output, cut_off=0.0):
    sites = {}
    with open(calls) as file:
        for line in file:
            chrom, pos, strand, in_strand, _, _, p0, p1, label, kmer = line.split()
            p0, p1 = float(p0), float(p1)
            if abs(p0 - p1) >= cut_off:
                site = sites.setdefault(
                    (chrom, int(pos)), [0.0, 0.0, 0, 0, strand, in_strand, kmer]
                )
                site[0] += p0
                site[1] += p1
                site[2] += label == "1"
                site[3] += 1
    with open(output, "w") as file:
        for (chrom, pos), (p0, p1, modified, count, strand, in_strand, kmer) in sorted(
            sites.items()
        ):
            file.write(f"{chrom}\t{pos}\t{strand}\t{in_strand}\t{p0:.3f}\t{p1:.3f}\t{modified}\t")
            file.write(f"{count - modified}\t{count}\t{modified / count:.4f}\t{kmer}\n")
