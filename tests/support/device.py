"""Where the engine and the trainer run. Tests see a GPU only under `make gpu-check`; see conftest.py."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
