"""`buildtool serve`: HTTP above the loader. Needs the `serve` extra, but not torch."""
