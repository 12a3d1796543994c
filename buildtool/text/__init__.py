"""Text in and out of a package, by the files in its `assets/`. Needs the `text` extra, but not torch."""
