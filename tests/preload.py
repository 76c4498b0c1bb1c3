"""What the fork server imports once, so that the stages it starts are quick."""

# ruff: noqa: F401
import cv2
import datasets
import kornia.filters
import matplotlib.backends.backend_agg
import matplotlib.figure
import torch.utils.tensorboard
from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel, UniPCMultistepScheduler
from transformers import CLIPImageProcessor, CLIPModel, CLIPTokenizer

import curate
import evaluate
import train
