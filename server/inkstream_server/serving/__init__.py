"""Between the routes and the engine: admission, jobs and metrics."""
