"""ResNet-18 prediction in the style of timm's guide, with a DataLoader.

python -m benchmarks.speed.baselines.predict WEIGHTS RESOLUTION DIRECTORY OUT.csv
"""

import csv
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from benchmarks.speed.baselines.training import BATCH_SIZE, NORMALIZATION_TRANSFORMS

_BACKBONE_KEY_PREFIX = "body."  # of the timm model's tensors in automed's weights file


class ImageFileDataset(Dataset):
    """The files in `directory`, sorted by name, as normalised tensors of `resolution` pixels."""

    def __init__(self, directory: Path, resolution: int) -> None:
        self.paths = sorted(directory.iterdir())
        resize = v2.Resize((resolution, resolution))
        self.transform = v2.Compose([resize, v2.ToImage(), *NORMALIZATION_TRANSFORMS])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def main() -> None:
    """Write one CSV row per image, with its path and its class probabilities."""
    weights_file, resolution, image_directory, output_file = sys.argv[1:]
    weights = {
        key.removeprefix(_BACKBONE_KEY_PREFIX): tensor
        for key, tensor in load_file(weights_file).items()
        if key.startswith(_BACKBONE_KEY_PREFIX)
    }
    model = timm.create_model("resnet18", num_classes=len(weights["fc.bias"])).eval()
    model.load_state_dict(weights)
    dataset = ImageFileDataset(Path(image_directory), int(resolution))
    with torch.inference_mode():
        loader = DataLoader(dataset, BATCH_SIZE)
        probabilities = torch.cat([model(pixels).softmax(dim=1) for pixels in loader])
    with open(output_file, "w", newline="") as file:
        csv.writer(file).writerows(
            [path, *row] for path, row in zip(dataset.paths, probabilities.tolist(), strict=True)
        )


if __name__ == "__main__":
    main()
