"""The TFDS builder and the tf.data stream. No other package imports TensorFlow."""
