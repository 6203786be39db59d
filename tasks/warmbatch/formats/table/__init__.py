"""Tables in and out: a row of cells becomes a request, and its answer becomes further cells."""
