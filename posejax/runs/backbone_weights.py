"""Initial variables from pretrained weights."""

from collections.abc import Iterable
from pathlib import Path

from posejax.files import translate_read_errors
from posejax.pipeline.protocols import Variables
from posejax.runs.pytorch.importer import StateDict, convert_network_weights
from posejax.runs.pytorch.torch_files import read_state_dict
from posejax.types import UserError


def _remove_unused_stages(state_dict: StateDict, layer_names: Iterable[str]) -> StateDict:
    """Remove the last stages of a ResNet from `state_dict` if the backbone with `layer_names` ends before them."""
    unused_stages = {"layer3", "layer4"} - {name.split(".")[0] for name in layer_names}
    return {key: value for key, value in state_dict.items() if key.split(".")[0] not in unused_stages}


def load_backbone_variables(source: str, template: Variables) -> Variables:
    """Return the subtrees of `template` under a module named "backbone", filled from `source`.

    `source` is a weights file, or a Hugging Face repository with a model.safetensors.
    """
    stage_names = [name for name, collections in template.items() if "backbone" in collections["params"]]
    if not stage_names:
        raise UserError("backbone_weights requires epropnp, a FusionNet, or model.refiner_backbone=resnet18.")
    path = Path(source)
    if not path.is_file():
        from huggingface_hub import hf_hub_download

        with translate_read_errors(source, "a weights file, or a model on Hugging Face", Exception):
            path = Path(hf_hub_download(source, "model.safetensors"))
    state_dict, variables = read_state_dict(path), {}
    for name in stage_names:
        backbone_template = {collection: tree["backbone"] for collection, tree in template[name].items()}
        weights = _remove_unused_stages(state_dict, backbone_template["params"])
        collections = convert_network_weights(weights, backbone_template, source)
        variables[name] = {collection: {"backbone": tree} for collection, tree in collections.items()}
    return variables
