"""Reports on finished runs, the estimation bias of their critics, and checks of a task before training."""
