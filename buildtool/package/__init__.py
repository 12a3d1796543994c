"""A package as files: putting one together, checking it, and describing it. Nothing here imports the compiler."""
