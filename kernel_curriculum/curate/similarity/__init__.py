"""Static comparison of programs, by syntax tree or by the dataflow graph of `forward`. No program is run."""
