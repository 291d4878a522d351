"""Bundles with a hand-set network that thresholds a synthetic scan, for the tests of inference-only packs."""

import numpy as np
import torch
import yaml
from monai.networks.blocks import Convolution
from scipy.spatial.transform import Rotation

import semiseg
from common.networks.ensemble import Ensemble
from common.runtime.serialization import Weights
from common.schemas.plan import Plan
from common.schemas.provenance import Provenance
from tests.support import unpack_archive

SIZE = (44, 40, 14)
OBLIQUE = np.eye(4)
OBLIQUE[:3, :3] = Rotation.from_euler("xyz", [20, -60, 10], degrees=True).as_matrix() * [0.8, -0.8, 3]
# A bright ellipsoid with a brighter core, and a small bright cube in a corner.
RADIUS = np.linalg.norm((np.indices(SIZE).T - [25, 18, 7]) / [17, 15, 7], axis=-1).T
IMAGE = np.float32(np.clip(1.2 - RADIUS, 0, 1) * 100)
IMAGE[:4, :4, :3] = 60
PLAN_2D = {"patch_size": (24, 24), "spacing": (1.1, 1.1), "orientation": "LPI", "ignore_identity_affine": True}
PLAN_3D = {"patch_size": (24, 24, 24), "spacing": (0.7, 0.8, 1), "coarsening": 1.3, "orientation": "SAR"}


def save_weights(bundle, members, plan, largest_component=False):
    scans = dict.fromkeys(("learnt_from", "seen_unlabeled", "chosen_on"), ())
    origin = dict.fromkeys(("started_from", "custom_preprocessing"))
    provenance = Provenance(protocol="fast", largest_component=largest_component, iteration=1, **scans, **origin)
    (bundle / "models").mkdir(exist_ok=True)
    Weights(Ensemble(members).state_dict(), plan, provenance).save(bundle / "models/model.pt")


def edit_configs(bundle, **entries):
    with (bundle / "configs/inference.yaml").open("a") as file:
        yaml.safe_dump(entries, file)


def install_threshold_model(bundle, thresholds, largest_component=False, **fields):
    """The class is the count of `thresholds` below the last channel's next voxel, so orientation and spacing matter."""
    plan = Plan(networks=("custom",), label_values=(0, 7, 300), **fields)
    arguments = {"spatial_dims": plan.spatial_dims, "in_channels": plan.in_channels, "kernel_size": 5}
    network = Convolution(out_channels=3, conv_only=True, **arguments).requires_grad_(False)
    network.conv.weight.zero_()[:, -1, 4, 3, *[2] * (plan.spatial_dims - 2)] = torch.arange(3.0)
    network.conv.bias[:] = -torch.tensor([0, *thresholds]).cumsum(0)
    save_weights(bundle, [network], plan, largest_component)
    config = {"_target_": "Convolution", "out_channels": "$@plan.num_classes", "conv_only": True, **arguments}
    edit_configs(bundle, **{"network_def#custom_networks": [config]})


def pack_bundle(bundle):
    return unpack_archive(semiseg.pack(bundle, bundle.parent / "packs", inference_only=True))
