"""Checks that run before training: of a user's task, and of a backend against a reference backend."""
