"""The build: a doit DAG with one module for each stage, and stamps that decide what runs."""
