"""Element types, formats and layouts."""
