"""The engines and the report formats that the benchmarks share."""
