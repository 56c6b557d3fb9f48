"""Runs a policy in its task: evaluation, worker processes, the interactive viewer, videos and web pages."""
