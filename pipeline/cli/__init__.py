"""The `wds-pipeline` command, with one package for each subcommand."""
