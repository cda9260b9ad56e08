"""Flax layers for the pose networks.

Feature maps are [B, H, W, C], point clouds are [B, N, C], and layers compute in the dtype of their input.
Checkpoints store the layer names. If a layer has a PyTorch reference implementation, they match its state-dict keys.
"""

from posejax.layers.assa import ASSA
from posejax.layers.basic import Conv, Dense, Mode, Norm
from posejax.layers.ebb import ImageEBB, LightEBB
from posejax.layers.fusionnet import AtB
from posejax.layers.gde import GDE
from posejax.layers.resnet import ResNet
from posejax.layers.shufflenet import ShuffleStage

__all__ = ["ASSA", "GDE", "AtB", "Conv", "Dense", "ImageEBB", "LightEBB", "Mode", "Norm", "ResNet", "ShuffleStage"]
