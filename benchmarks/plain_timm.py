"""The script one would write without sril: timm, a DataLoader, and a scikit-learn head.

python benchmarks/plain_timm.py learn|predict PHOTOS HEAD.npz
"""

import sys

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


def main(job: str, photos: str, head_file: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(
        "vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224, num_classes=0
    )
    model.eval().to(device)
    config = {**timm.data.resolve_model_data_config(model), "input_size": (3, 224, 224)}
    dataset = ImageFolder(photos, timm.data.create_transform(**config))
    loader = DataLoader(dataset, 32, num_workers=min(torch.get_num_threads(), 8))
    with torch.inference_mode():
        features = torch.cat([model(images.to(device)).cpu() for images, _ in loader]).numpy()
    if job == "learn":
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

        head = LinearDiscriminantAnalysis("lsqr", shrinkage=0.1).fit(features, dataset.targets)
        np.savez(head_file, weights=head.coef_, biases=head.intercept_)
    else:
        head = np.load(head_file)
        print((features @ head["weights"].T + head["biases"]).argmax(1))


if __name__ == "__main__":
    main(*sys.argv[1:])
