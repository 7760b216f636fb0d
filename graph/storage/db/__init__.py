"""The SQL database of jobs and results, and the rules by which servers share it."""
