"""What a dynamics model predicts, and how a prediction becomes a state, an observation and a reward."""
