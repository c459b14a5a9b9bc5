"""Why do two runs give different numbers?"""

import torch
from torch import nn

import convscope

device = "cuda" if torch.cuda.is_available() else "cpu"


def train(
    images: tuple[int, ...] = (16, 3, 40, 40), taps: int = 5, dropout_seed: int = 0
) -> convscope.Recording:
    torch.manual_seed(0)
    stem, middle, head = nn.Conv2d(images[1], 32, taps), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 8, 3)
    model = nn.Sequential(stem, nn.ReLU(), middle, nn.Dropout(0.1), head).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.randn(images).to(device)
    torch.manual_seed(dropout_seed)
    with convscope.record(model, check=True) as recording:
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return recording


def show(title: str, first: convscope.Recording, second: convscope.Recording) -> None:
    result = convscope.diff(first, second)
    print(f"== {title}", str(result).rpartition("\n\n")[2], "", sep="\n")  # less the table of picks


grey = (64, 1, 28, 28)
show("The same script twice, on grey images", train(grey, taps=3), train(grey, taps=3))
with convscope.ban("nondeterministic"):
    first = train()
    show("With no nondeterministic algorithm", first, train())
    show("Another seed for the dropout", first, train(dropout_seed=1))
    with convscope.ban("tf32"):
        show("Without TF32", first, train())
