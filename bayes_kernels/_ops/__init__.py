"""A folder for each op: its function, its checks, its reference and its backends."""
