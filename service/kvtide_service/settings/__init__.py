"""Reading and checking settings: flags, variables and files."""
