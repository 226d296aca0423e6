"""The workloads, the baseline and the soak test of `scripts.bench_grade`."""
