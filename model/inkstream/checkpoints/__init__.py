"""Finding and reading models. Only JSON, Jinja and safetensors files are opened: no code runs."""
