"""Reusable components for robot tasks. docs/robots.md lists them."""
