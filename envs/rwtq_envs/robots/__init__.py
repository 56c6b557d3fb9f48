"""Tasks for MuJoCo Menagerie's robot models, meant to be subclassed or copied."""
