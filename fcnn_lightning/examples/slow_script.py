"""A training script that is no faster on an A100 than on a laptop. Its mistakes are on purpose, and marked."""

import argparse

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from fcnn_lightning.data.images import Split
from fcnn_lightning.data.sources import load_source


class Pictures(Dataset):
    def __init__(self, split: Split) -> None:
        self.split = split
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        picture = Image.fromarray(self.split.images[row].numpy())  # mistake: PIL for every image, every epoch
        return self.transform(picture), int(self.split.labels[row])


def main(batch_size: int = 1, epochs: int = 15, source: str = "fashion-mnist") -> None:  # mistake: batch size 1
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = load_source(source)
    loader = DataLoader(Pictures(data.train), batch_size=batch_size, shuffle=True, num_workers=2)
    hidden = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(1024, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)  # mistake: no momentum

    for epoch in range(epochs):
        total = 0.0
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            total += loss.item()  # mistake: waits for the GPU on every update
        print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}")

    correct = 0
    with torch.no_grad():
        for images, labels in DataLoader(Pictures(data.test), batch_size=batch_size):
            correct += (model(images).argmax(1) == labels).sum().item()  # mistake: the batch is still on the CPU
    print(f"test accuracy {correct / len(data.test):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--source", default="fashion-mnist")
    main(**vars(parser.parse_args()))
