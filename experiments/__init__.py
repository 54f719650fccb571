"""The studies of the two papers, their results, and the benchmark."""
