"""What the tests share with one another and with the benchmarks."""
