"""The JAX peer, as a script: an epoch as one jitted scan. Prints its seconds, without the compilation."""

import os
import sys
import time
from itertools import pairwise
from typing import Any


def main(file: str, device: str, epochs: int, batch: int, lr: float, momentum: float, sizes: list[int]) -> float:
    os.environ.update(JAX_PLATFORMS=device, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import jax
    import jax.numpy as jnp
    import numpy as np

    rows = np.load(file)
    count = len(rows["labels"])
    images, labels = jnp.asarray(rows["images"].reshape(count, -1)) / 127.5 - 1, jnp.asarray(rows["labels"])
    key = jax.random.key(0)
    weights = [(jax.random.uniform(key, (i, o), minval=-1) / i**0.5, jnp.zeros(o)) for i, o in pairwise(sizes)]

    def loss(weights: Any, x: Any, y: Any) -> Any:
        for matrix, bias in weights[:-1]:
            x = jax.nn.relu(x @ matrix + bias)
        logits = x @ weights[-1][0] + weights[-1][1]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()

    def epoch(state: Any, images: Any, labels: Any, order: Any) -> Any:
        def update(state: Any, rows: Any) -> Any:
            weights, velocity = state
            gradients = jax.grad(loss)(weights, images[rows], labels[rows])
            velocity = jax.tree.map(lambda v, g: momentum * v + g, velocity, gradients)
            return (jax.tree.map(lambda w, v: w - lr * v, weights, velocity), velocity), None

        return jax.lax.scan(update, state, order)[0]

    state = weights, jax.tree.map(jnp.zeros_like, weights)
    order = jax.random.permutation(key, count)[: count // batch * batch].reshape(-1, batch)
    compiled = jax.jit(epoch, donate_argnums=0).lower(state, images, labels, order).compile()
    for _ in range(epochs):
        started = time.perf_counter()
        state = jax.block_until_ready(compiled(state, images, labels, order))
    return (time.perf_counter() - started) * count / order.size  # a scan has no room for a ragged batch


if __name__ == "__main__":
    file, device, epochs, batch, lr, momentum, *sizes = sys.argv[1:]
    print(main(file, device, int(epochs), int(batch), float(lr), float(momentum), [int(size) for size in sizes]))
