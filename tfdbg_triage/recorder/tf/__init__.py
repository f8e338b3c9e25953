"""Whatever uses a name that TensorFlow or Keras keeps private."""
