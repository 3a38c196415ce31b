"""Parts of the IMDB benchmarks."""
