"""ShuffleNet V2 and its selective-kernel attention."""

import torch
from torch import nn
from torch.nn import functional as F

from automed.models import FAMILIES
from automed.models.shufflenet import SelectiveKernel
from tests.helpers import randomize_norm_layers


def test_no_attention_matches_torchvision():
    from torchvision.models import shufflenet_v2_x0_5

    reference = randomize_norm_layers(shufflenet_v2_x0_5(num_classes=5))
    model = FAMILIES["shufflenet"](width=0.5).build(5, 64, load_weights=False).eval()
    model.load_state_dict(
        dict(zip(model.state_dict(), reference.state_dict().values(), strict=True))
    )
    x = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(model(x), reference(x))


def test_selective_kernel_applies_softmax_across_branches():
    block = randomize_norm_layers(
        SelectiveKernel(lambda dilation: nn.Conv2d(8, 8, 3, 1, dilation, dilation), 8, 32)
    )
    x = torch.randn(2, 8, 6, 6)
    branches = torch.stack([block.near(x), block.far(x)], dim=1)
    weights = F.softmax(block.select(branches.sum(dim=1)).view(2, 2, 8, 1, 1), dim=1)
    torch.testing.assert_close(block(x), (weights * branches).sum(dim=1))
