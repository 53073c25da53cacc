"""The fast path for any training step. It knows nothing of images or run folders.

A small net's update is a few dozen tiny kernels, and Python takes longer to send them than the device takes to run
them. So we watch a few real updates, and then replay their kernels without the Python. Start with `engine.py`.

One replayed update under FastTrainer goes this way:

1. `FastEpochLoop.advance` fetches the batch, or only its sample numbers, and passes it on to the `Engine`.
2. The engine finds the program for batches of this shape, and checks its guards.
3. `Program.replay` copies the learning rates from the optimizer into tensors, and runs the kernels that `Update` ran
   when it was watched: cutting out the batch, `training_step`, backward, and the optimizer's step.
4. The step's calls of `self.log` join a queue, and a scheduler sets the next learning rate.

| file | job |
|---|---|
| `engine.py` | decides for each update: watch it, replay it, or simply run it |
| `watching.py` | watches one update, through `trace.py` (tensors) and `listener.py` (Python) |
| `hidden_reads.py` | the few functions of torch that a trace alone would misjudge |
| `guards.py` | the Python values that must stay as they were for a replay to be right |
| `program.py` | a replay: `kernels.py` on a CPU, and the same inside `cuda_graph.py` on a GPU |
| `simplify.py` | takes needless operations out of it |
| `optimizers.py` | lets a scheduler's learning rate reach a replay |
| `deferred.py` | `self.log` and torchmetrics, which run after the replay |
| `trainer.py` | `FastTrainer`; `update.py` is the update that it replays, and `lightning_loop.py` is its loop |
| `hooks.py` | which batches Lightning itself must see |
| `plain_loop.py` | `replayed` |
| `resident.py` | keeps a data set on the device; `reading.py` reads it, and `loaders.py` decides when that pays |
| `indexed.py` | batches as sample numbers, so that cutting them out is replayed too |
| `precomputed.py` | preprocesses a whole data set once, where nothing augments it |
| `casts.py` | on a GPU, gathers mixed precision's casts into two kernels |
| `onednn.py` | on AMD's CPUs, a faster library for large products |
| `threads.py` | how many threads a CPU trains with |
| `obstacles.py`, `sources.py` | why an update cannot be replayed, and the user's line that causes it |
| `nested.py`, `randomness.py` | batches as flat lists of tensors; the global random generators |
"""
