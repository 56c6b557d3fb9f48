"""The execution environment: devices, host resources, files, console output and JAX's configuration."""
