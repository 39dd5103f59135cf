"""Read tables in text, Excel and Parquet: their cells, their header and their columns."""
