"""The subcommands. Each has `run(args)`, which gives the exit status."""
