"""The pipeline behind the commands: choose instances, write them, compile, validate, time, and record the results."""
