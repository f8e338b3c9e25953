"""Where releases of Keras differ."""

import tensorflow as tf

keras = tf.keras
IS_KERAS_2 = hasattr(keras.Model, "_configure_steps_per_execution")
IS_EARLY_KERAS_3 = not IS_KERAS_2 and int(keras.__version__.split(".")[1]) < 7


def innermost(layer_path):
    """Early releases of Keras 3 open each layer's scope twice, which numbers the second."""
    name = layer_path.split("/")[-1]
    return name.removesuffix("_1") if IS_EARLY_KERAS_3 else name
