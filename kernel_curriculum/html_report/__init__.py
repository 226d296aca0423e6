"""The self-contained HTML page that `kcur report` writes."""
