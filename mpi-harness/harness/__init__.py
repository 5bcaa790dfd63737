"""Virtual clusters and MPI jobs, for tests and benchmarks."""
