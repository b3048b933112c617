"""Ways for queries to read keys and values. Each trains, and decodes with a state of its own."""
