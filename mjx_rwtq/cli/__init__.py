"""The command line, which parses arguments, calls the API and prints its result."""
