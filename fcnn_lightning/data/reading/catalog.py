"""The public data sets that can be named, where they come from, and how their files are recognised."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..images import FASHION_CLASSES, Split
from . import idx

NAMES = ("fashion-mnist", "mnist", "kmnist")
FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


@dataclass(frozen=True)
class PublicSet:
    name: str
    folder: str  # torchvision's
    mirrors: Sequence[str]
    class_names: Sequence[str]
    checksums: Sequence[str]  # in the order of FILES
    of_content: bool  # SHA-256 of the decompressed file, which survives recompression; else MD5 of the .gz


FASHION_MNIST = PublicSet(
    "fashion-mnist",
    "FashionMNIST",
    (
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ),
    FASHION_CLASSES,
    (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
    of_content=True,
)


def public_set(name: str) -> PublicSet:
    if name == "fashion-mnist":
        return FASHION_MNIST
    from torchvision import datasets

    definition = {"mnist": datasets.MNIST, "kmnist": datasets.KMNIST}[name]
    checksums = [dict(definition.resources)[f"{file}.gz"] for file in FILES]
    return PublicSet(name, definition.__name__, definition.mirrors, definition.classes, checksums, of_content=False)


def content_checksum(array: np.ndarray) -> str:
    """The SHA-256 that an array has as an IDX file."""
    digest = hashlib.sha256(idx.header(array.shape))
    digest.update(np.ascontiguousarray(array, np.uint8).data)
    return digest.hexdigest()


def is_fashion_mnist(train: Split, test: Split) -> bool:
    tensors = (train.images, train.labels, test.images, test.labels)
    checks = reversed(list(zip(tensors, FASHION_MNIST.checksums)))  # the smallest first
    return all(content_checksum(tensor.numpy()) == checksum for tensor, checksum in checks)
