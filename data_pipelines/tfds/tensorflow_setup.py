"""Import of TensorFlow and TFDS with reduced logging and with GPUs hidden, which reserves them for JAX."""

import os
from contextlib import suppress

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import tensorflow as tf
import tensorflow_datasets as tfds

with suppress(RuntimeError):  # Raised if the calling program has already initialized TensorFlow.
    tf.config.set_visible_devices([], "GPU")

__all__ = ["tf", "tfds"]
