"""The subcommands. Each has `run(args)`, which returns the exit status."""
