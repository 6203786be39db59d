"""What differs between processors: data types, memory and kernels."""
