"""Concept Embedding Models, their backbones, and the trainer."""

from .backbones import BACKBONES, build_backbone, latent_size
from .batches import Batches, place
from .fitting import fit_cem, run_cem
from .loss import ConceptLoss
from .model import CEM, CEMOutput
from .trainer import Schedule, train

__all__ = [
    "BACKBONES",
    "CEM",
    "Batches",
    "CEMOutput",
    "ConceptLoss",
    "Schedule",
    "build_backbone",
    "fit_cem",
    "latent_size",
    "place",
    "run_cem",
    "train",
]
