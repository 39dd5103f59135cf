"""Read the formats of files. `data.readers` has the row that gives each its suffixes."""
