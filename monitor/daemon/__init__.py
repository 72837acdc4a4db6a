"""The long-running process: a worker for each model, the scheduler, the HTTP server and signal handling."""
