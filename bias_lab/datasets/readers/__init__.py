"""Readers for CSV, JSON, Excel and Parquet files. `files` reads rows, and `records` makes questions."""
