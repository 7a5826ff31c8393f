"""A small model that the export tests share."""

from torch import nn


class SmallClassifier(nn.Module):
    """Applies `operation` to the pooled features."""

    def __init__(self, operation, class_count=3):
        super().__init__()
        self.conv, self.operation = nn.Conv2d(3, 8, 3), operation
        self.head = nn.Linear(8, class_count)

    def get_classifier(self):
        return self.head

    def forward(self, x):
        return self.head(self.operation(self.conv(x).mean(dim=(2, 3))))
