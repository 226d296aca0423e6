"""`kcur serve`: a `Grader` behind KernelGYM's HTTP API."""
