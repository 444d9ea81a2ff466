"""One module a command: each validates its settings, calls the pipeline and writes outputs."""
