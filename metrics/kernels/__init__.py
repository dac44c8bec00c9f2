"""The only code that differs between the host, where it is NumPy, and an accelerator."""
