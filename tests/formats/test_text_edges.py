"""Text whose first lines could be mistaken for another kind's."""

from support.helpers import cli, read, write


def test_fasta_results_with_a_tab_in_a_later_name_are_still_counted_as_fasta():
    write("in.fa", ">a\nAC\n>b\tx\nGT\n")
    cli("run -i in.fa --shards 1 -o out.fa -- cat")
    assert read("out.fa") == read("in.fa")


def test_a_header_that_is_not_utf8_is_refused_for_columns():
    write("in.csv", b"caf\xe9,n\n1,2\n")
    write("w.py", "def f(batch):\n    return batch\n")
    assert "UTF-8" in cli("run -i in.csv --columns n --python w.py:f -o out.csv", status=2)
