"""What runs inside a sandbox. It may import the standard library and nothing else."""
