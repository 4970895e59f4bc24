"""One lesson a file. Its docstring is its summary, and `explain(page, **inputs)` writes it."""
