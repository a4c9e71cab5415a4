"""Facts that live once: dtypes, functions, matrix instructions and targets."""
