"""Other libraries' interfaces, as thin shells over our kernels."""

from .patches import accel, load_ipython_extension, unload_ipython_extension

__all__ = ["accel", "load_ipython_extension", "unload_ipython_extension"]
