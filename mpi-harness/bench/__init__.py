"""Benchmarks of seqlane beside its peers. `make bench` runs them."""
