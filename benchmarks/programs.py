"""Training programs for the recorder's benchmark. None of them knows about the recorder.

usage: python benchmarks/programs.py NAME STEPS [--jit] [--fault STEP] [--check-numerics]
"""

import argparse

import numpy as np
import tensorflow as tf

keras = tf.keras
layers = keras.layers
POOL = 64


class Pool(layers.Layer):
    """The mean over a text's tokens, of which an empty text has none."""

    def call(self, inputs):
        states, tokens = inputs
        present = tf.cast(tokens > 0, states.dtype)[..., None]
        return tf.reduce_sum(states * present, 1) / tf.reduce_sum(present, 1)


class Shares(layers.Layer):
    def call(self, x):
        return x / tf.reduce_sum(x, tuple(range(1, len(x.shape))), keepdims=True)


def transformer(rng):
    tokens = keras.Input((32,), dtype="int32")
    x = layers.Embedding(4000, 64)(tokens)
    for _ in range(4):
        attended = layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        hidden = layers.Dense(64)(layers.Dense(256, "gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(hidden))
    model = keras.Model(tokens, layers.Dense(1)(Pool()([x, tokens])))
    return model, keras.optimizers.AdamW(1e-4), rng.integers(1, 4000, (POOL, 16, 32), "int32")


def convnet(rng):
    stack = [keras.Input((24, 24, 3)), Shares()]
    for filters in (16, 32, 64):
        stack += [layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization()]
        stack += [layers.ReLU(), layers.MaxPooling2D()]
    model = keras.Sequential([*stack, layers.Flatten(), layers.Dropout(0.3), layers.Dense(1)])
    return model, keras.optimizers.Adam(), rng.random((POOL, 64, 24, 24, 3), "float32")


def embedding(rng):
    tokens = keras.Input((24,), dtype="int32")
    x = Pool()([layers.Embedding(1_000_000, 64)(tokens), tokens])
    model = keras.Model(tokens, layers.Dense(1)(layers.Dense(256, "relu")(x)))
    return model, keras.optimizers.SGD(), rng.integers(1, 1_000_000, (POOL, 1024, 24), "int32")


def tiny(rng):
    model = keras.Sequential(
        [keras.Input((8,)), Shares(), layers.Dense(16, "relu"), layers.Dense(1)]
    )
    return model, keras.optimizers.Adam(), rng.random((POOL, 32, 8), "float32")


PROGRAMS = {make.__name__: make for make in (transformer, convnet, embedding, tiny)}


def build(name, jit, fault=-1):
    """A compiled model, and endless batches, of which number `fault` has an empty row."""
    rng = np.random.default_rng(0)
    model, optimizer, x = PROGRAMS[name](rng)
    model.compile(optimizer, "mse", jit_compile=jit)
    y, is_third = rng.normal(size=(*x.shape[:2], 1)).astype("float32"), np.arange(x.shape[1]) == 3
    emptied = x[fault % POOL] * ~is_third.reshape(-1, *[1] * (x.ndim - 2))
    data = tf.data.Dataset.from_tensor_slices((x, y)).repeat()
    if fault >= 0:
        spoiled = tf.data.Dataset.from_tensors((emptied, y[0]))
        data = data.take(fault).concatenate(spoiled).concatenate(data)
    return model, data


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=PROGRAMS)
    parser.add_argument("steps", type=int)
    parser.add_argument("--jit", action="store_true")
    parser.add_argument("--fault", type=int, default=-1)
    parser.add_argument("--check-numerics", action="store_true")
    options = parser.parse_args()
    if options.check_numerics:
        tf.debugging.enable_check_numerics()
    model, data = build(options.name, options.jit, options.fault)
    model.fit(data, steps_per_epoch=options.steps, shuffle=False, verbose=0)
