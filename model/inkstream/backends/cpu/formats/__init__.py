"""Weight formats, one to a module, and what they share. docs/kernels.md draws their layouts."""
