"""Physics engines for one environment, backends that batch them, and the selection of a backend."""
