"""The `wds-pipeline` command, one subcommand per file."""
