"""What outlives the server: rows in a database, and the files that they name. Every call here blocks."""
