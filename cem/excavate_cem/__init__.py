"""Concept Embedding Models, their backbones, and the trainer."""

from .backbones import BACKBONES, build_backbone, latent_size
from .baselines import CBM, BlackBox
from .batches import Batches, place
from .capture import Capture
from .checkpoints import Preprocessing, import_cem
from .educe import EDUCE
from .fitting import fit_cem, run_cem
from .loss import ConceptLoss
from .model import CEM, CEMOutput, ConceptModel, Layout
from .pretrained import ImageEncoder, TextEncoder
from .regularisation import ConceptHeads, fit_with_concepts
from .trainer import Schedule, require_compiler, train

__all__ = [
    "BACKBONES",
    "CBM",
    "CEM",
    "EDUCE",
    "Batches",
    "BlackBox",
    "CEMOutput",
    "Capture",
    "ConceptHeads",
    "ConceptLoss",
    "ConceptModel",
    "ImageEncoder",
    "Layout",
    "Preprocessing",
    "Schedule",
    "TextEncoder",
    "build_backbone",
    "fit_cem",
    "fit_with_concepts",
    "import_cem",
    "latent_size",
    "place",
    "require_compiler",
    "run_cem",
    "train",
]
