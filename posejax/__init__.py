"""6D object pose estimation in JAX.

Lengths are in meters, camera axes are OpenCV's, and a pose maps the object frame to the camera frame.
"""

import lazy_loader

__version__ = "0.2.0"

# The exports are declared in __init__.pyi and imported on first use, so `--help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
