"""The JAX peers, as a script of their own: JAX's threads do not survive the forks of a DataLoader. Prints JSON."""

import json
import os
import sys
import time
from itertools import pairwise
from typing import Any


def epoch_function(lr: float, momentum: float) -> Any:
    """From (weights, velocities), the samples of each batch, and the data, to (weights, velocities)."""
    import jax
    import jax.numpy as jnp

    def loss(weights: Any, x: Any, y: Any) -> Any:
        for matrix, bias in weights[:-1]:
            x = jax.nn.relu(x @ matrix + bias)
        logits = x @ weights[-1][0] + weights[-1][1]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()

    def epoch(state: Any, order: Any, images: Any, labels: Any) -> Any:
        def update(state: Any, rows: Any) -> Any:
            weights, velocity = state
            gradients = jax.grad(loss)(weights, images[rows], labels[rows])
            velocity = jax.tree.map(lambda v, g: momentum * v + g, velocity, gradients)
            return (jax.tree.map(lambda w, v: w - lr * v, weights, velocity), velocity), None

        return jax.lax.scan(update, state, order)[0]

    return epoch


def epoch_seconds(
    rows: Any, epochs: int, batch: int, lr: float, momentum: float, sizes: list[int], members: int
) -> float:
    """An epoch as one jitted scan, with vmap over the members if there are several. Compiling is left out."""
    import jax
    import jax.numpy as jnp

    count = len(rows["labels"])
    images, labels = jnp.asarray(rows["images"].reshape(count, -1)) / 127.5 - 1, jnp.asarray(rows["labels"])

    def start(key: Any) -> Any:
        weights = [(jax.random.uniform(key, (i, o), minval=-1) / i**0.5, jnp.zeros(o)) for i, o in pairwise(sizes)]
        order = jax.random.permutation(key, count)[: count // batch * batch].reshape(-1, batch)
        return (weights, jax.tree.map(jnp.zeros_like, weights)), order

    epoch = epoch_function(lr, momentum)
    keys = jax.random.split(jax.random.key(0), members)
    state, order = jax.vmap(start)(keys) if members > 1 else start(keys[0])
    each = jax.vmap(epoch, (0, 0, None, None)) if members > 1 else epoch
    compiled = jax.jit(each, donate_argnums=0).lower(state, order, images, labels).compile()
    for _ in range(epochs):
        started = time.perf_counter()
        state = jax.block_until_ready(compiled(state, order, images, labels))
    return (time.perf_counter() - started) * count * members / order.size  # a scan has no room for a ragged batch


def sprint(rows: Any, h: dict[str, Any], batch: int, epochs: int, seed: int) -> dict[str, float]:
    """The sprint recipe as one jitted function, timed from raw pixels with its compilation. It makes no curves."""
    import jax
    import jax.numpy as jnp

    images, labels, test_images = (jnp.asarray(rows[name]) for name in ("images", "labels", "test_images"))
    width, kept, updates = h["hidden_size"], h["patterns"], epochs * (len(labels) // batch)

    def curve(images: Any) -> Any:
        return 2 * (images / 255) ** h["pixel_power"]

    def project(x: Any, fitted: Any) -> Any:
        return (fitted[0].T @ x @ fitted[1]).reshape(len(x), -1)

    def inputs(fitted: Any, images: Any) -> Any:
        return project(curve(images) - fitted[2], fitted) * fitted[3]

    def logits(weights: Any, x: Any) -> Any:
        return jnp.abs(x @ weights[0] + weights[1]) @ weights[2] + weights[3]

    def fit(images: Any, labels: Any, key: Any) -> Any:
        x = curve(images[:3000])
        x, mean = x - x.mean(0), x.mean(0)
        axes = [jnp.linalg.eigh(jnp.einsum(sums, x, x))[1][:, -kept:] for sums in ("nij,nkj->ik", "nij,nik->jk")]
        variances = (project(x, axes) ** 2).mean(0)
        gains = (variances + h["whitening"]) ** -0.5
        fitted = *axes, mean, gains / jnp.sqrt((variances * gains**2).sum() / 784)
        keys, prepared = jax.random.split(key, 2 + epochs), inputs(fitted, images)
        y, x, angle, phase, pace = jax.random.uniform(keys[0], (5, width, 1, 1))
        down, right = jnp.arange(28)[:, None] - 27 * y, jnp.arange(28) - 27 * x
        across = down * jnp.cos(angle * jnp.pi) + right * jnp.sin(angle * jnp.pi)
        patch = jnp.exp(-(down**2 + right**2) / (2 * h["init_radius"] ** 2))
        first = project(jnp.cos(across * (0.25 + 2.75 * pace) + 2 * jnp.pi * phase) * patch, axes).T
        last = jax.random.uniform(keys[1], (width, 10), minval=-1) / width**0.5
        weights = [first / jnp.linalg.norm(first, axis=0), jnp.zeros(width), last, jnp.zeros(10)]

        def loss(weights: Any, rows: Any) -> Any:
            targets = jax.nn.one_hot(labels[rows], 10) * (1 - h["label_smoothing"]) + h["label_smoothing"] / 10
            return -(jax.nn.log_softmax(logits(weights, prepared[rows])) * targets).sum(1).mean()

        def update(state: Any, step: Any) -> Any:
            (weights, velocity), (rows, progress) = state, step
            rate = h["lr"] * jnp.minimum(progress / h["warmup"], (1 - progress) / (1 - h["warmup"]))
            gradients, rates = jax.grad(loss)(weights, rows), [rate, rate, *[rate * h["output_lr"]] * 2]
            velocity = [h["momentum"] * v + g for v, g in zip(velocity, gradients)]
            moved = [w - r * (g + h["momentum"] * v) for w, r, g, v in zip(weights, rates, gradients, velocity)]
            return (moved, velocity), None

        orders = [jax.random.permutation(key, len(labels))[: updates // epochs * batch] for key in keys[2:]]
        steps = jnp.concatenate(orders).reshape(-1, batch), (jnp.arange(updates) + 0.5) / updates
        return jax.lax.scan(update, (weights, list(map(jnp.zeros_like, weights))), steps)[0][0], fitted

    key, started = jax.random.key(seed), time.perf_counter()
    trained = jax.block_until_ready(jax.jit(fit)(images, labels, key))
    seconds = time.perf_counter() - started
    hits = logits(trained[0], inputs(trained[1], test_images)).argmax(1) == rows["test_labels"]
    return {"train_seconds": seconds, "test_accuracy": float(hits.mean()), "epochs": epochs}


if __name__ == "__main__":
    file, device, name, arguments = sys.argv[1:]
    os.environ.update(JAX_PLATFORMS=device, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import numpy as np

    print(json.dumps(globals()[name](dict(np.load(file)), **json.loads(arguments))))
