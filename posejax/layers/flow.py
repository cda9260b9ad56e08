"""A render-and-compare network on the first two stages of a ResNet-18, which can be pretrained."""

import flax.linen as nn
from jax import Array

from posejax.layers.basic import Conv, Dense, Mode, Norm
from posejax.layers.hybrid import Correspondences, HybridInputs, predict_correspondences
from posejax.layers.resnet import BasicBlock
from posejax.ops.convolutions import apply_max_pool
from posejax.ops.resizing import upsample_2x

_WIDTH = 32


class _Backbone(nn.Module):
    """Return features at strides 2, 4 and 8. Layer names match torchvision's."""

    @nn.compact
    def __call__(self, image: Array, rendering_features: Array, mode: Mode) -> tuple[Array, Array, Array]:
        half = nn.relu(Norm(name="bn1")(Conv(64, 7, 2, name="conv1")(image), mode))
        quarter = BasicBlock(64, 1, name="layer1.0")(apply_max_pool(half), mode)
        quarter = BasicBlock(64, 1, name="layer1.1")(quarter + rendering_features, mode)
        eighth = BasicBlock(128, 2, name="layer2.0")(quarter, mode)
        return half, quarter, BasicBlock(128, 1, name="layer2.1")(eighth, mode)


def _normalize_exposure(image: Array) -> Array:
    """Scale each of `image` [B, S, S, 3] in [-2, 2] to about the same mean brightness."""
    colors = image + 2
    return 2 * colors / (colors.mean(axis=(1, 2, 3), keepdims=True) + 0.1) - 2


class ResidualFlowNet(nn.Module):
    """Map a batch of `HybridInputs` with a rendering to a batch of `Correspondences`."""

    object_count: int

    @nn.compact
    def __call__(self, inputs: HybridInputs, object_index: Array, mode: Mode) -> Correspondences:
        def apply_convolution(x: Array, features: int, name: str, stride: int = 1) -> Array:
            return nn.relu(Norm(name=f"{name}_norm")(Conv(features, stride=stride, name=name)(x), mode))

        assert inputs.rendering is not None
        rendering_half = apply_convolution(inputs.rendering, _WIDTH, "rendering1", 2)
        rendering_quarter = apply_convolution(rendering_half, 2 * _WIDTH, "rendering2", 2)
        embedding = nn.Embed(self.object_count, 2 * _WIDTH, name="objects")(object_index)
        rendering_quarter += embedding[:, None, None].astype(rendering_quarter.dtype)
        image = _normalize_exposure(inputs.image)
        half, quarter, eighth = _Backbone(name="backbone")(image, rendering_quarter, mode)
        x = apply_convolution(eighth, 4 * _WIDTH, "context1", 2)
        x = apply_convolution(x, 4 * _WIDTH, "context2")
        x = apply_convolution(upsample_2x(x) + eighth, 2 * _WIDTH, "up1")
        x = apply_convolution(upsample_2x(x) + quarter, 2 * _WIDTH, "up2")
        skip = rendering_half + Dense(_WIDTH, name="image_skip")(half)
        return predict_correspondences(x, skip, _WIDTH, self.object_count, object_index, True, True)
