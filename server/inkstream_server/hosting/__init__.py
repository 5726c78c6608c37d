"""What `inkstream serve` puts around the app: uvicorn, its protocol, signals and the log."""
