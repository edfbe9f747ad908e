"""What one would write without sril to adapt DINOv2-S: LoRA in plain PyTorch, with replay.

    python benchmarks/plain_lora.py STATE.pt PHOTOS

It trains for five epochs of crops at 168 pixels, on the new photos and 20 of each earlier class,
and then embeds them at 224 for a head to be fitted on.
"""

import sys
from pathlib import Path

import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

RANK, BLOCKS, EPOCHS, MEMORY = 16, 8, 5, 20
TO_INPUT = [
    transforms.ToTensor(),
    transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
WHOLE = transforms.Compose([transforms.Resize((224, 224)), *TO_INPUT])
CROPPED = transforms.Compose(
    [transforms.RandomResizedCrop(168, (0.3, 1)), transforms.RandomHorizontalFlip(), *TO_INPUT]
)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, tokens):
        return self.base(tokens) + self.up(self.down(tokens))


def batches(photos, transform, shuffle=False):
    def read(batch):
        images = [transform(default_loader(path)) for path, _ in batch]
        return torch.stack(images), torch.tensor([label for _, label in batch])

    return DataLoader(photos, 16, shuffle, collate_fn=read)


@torch.no_grad()
def class_means(network, photos):
    embeddings = torch.cat([network(images) for images, _ in batches(photos, WHOLE)])
    labels = torch.tensor([label for _, label in photos])
    return torch.stack([embeddings[labels == label].mean(0) for label in labels.unique()])


def main(file, folder):
    name = "vit_small_patch14_dinov2.lvd142m"
    network = timm.create_model(name, pretrained=True, img_size=224, dynamic_img_size=True)
    network.requires_grad_(False)
    for block in network.blocks[-BLOCKS:]:
        block.attn.qkv, block.mlp.fc1 = Lora(block.attn.qkv), Lora(block.mlp.fc1)
    means, photos = torch.zeros(0, network.num_features), []
    if file.exists():
        weights, means, photos = torch.load(file)
        network.load_state_dict(weights)
    new = [(path, len(means) + label) for path, label in ImageFolder(folder).samples]
    head = nn.Parameter(F.normalize(torch.cat([means, class_means(network, new)])))
    photos += new
    trained = [head, *(weight for weight in network.parameters() if weight.requires_grad)]
    optimiser = torch.optim.AdamW(trained, 5e-4)
    for _ in range(EPOCHS):
        for images, labels in batches(photos, CROPPED, shuffle=True):
            logits = 16 * F.normalize(network(images)) @ F.normalize(head).T
            optimiser.zero_grad()
            F.cross_entropy(logits, labels).backward()
            optimiser.step()
    by_class = ([photo for photo in photos if photo[1] == label] for label in range(len(head)))
    kept = [photo for members in by_class for photo in members[:MEMORY]]
    torch.save((network.state_dict(), class_means(network, photos), kept), file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
