import numpy as np
import keras
from keras import layers

keras.utils.set_random_seed(3)
rng = np.random.default_rng(3)

keras.mixed_precision.set_global_policy("mixed_float16")
x, held = rng.random((48, 12)).astype("float32"), rng.random((24, 12)).astype("float32")
x[:, 0] = held[:, 0] = 0
held[13, 0] = 0.8
y, held_y = rng.integers(0, 3, 48), rng.integers(0, 3, 24)
scale = layers.Normalization(name="scale")
scale.adapt(x)
model = keras.Sequential([keras.Input((12,)), scale, layers.Dense(8, "relu"), layers.Dense(3, dtype="float32")])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x, y, batch_size=8, epochs=2, validation_data=(held, held_y), verbose=2)
