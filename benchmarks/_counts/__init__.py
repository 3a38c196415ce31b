"""What the GPU kernels would do, counted from their compiled code. See gpu_counts.py."""
