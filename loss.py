"""The paper's equations, one small function each, and the experiment on their variance.

    python loss.py

Losses take and return tensors of shape (B,), one value for each example. With
e(c) = ‖ε − ε_*(x_t, c, t)‖², Eq. 8 defines

    α = β T ω,    d_θ = e_θ(c^w) − e_θ(c^l),    d_ref = e_ref(c^w) − e_ref(c^l).

DPO has the same d, over two images x^w, x^l and one condition. As in Diffusion-DPO's code, ω is the same at every t,
and the flag --beta stands for 2 β T ω. So α = beta / 2.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:  # Importing the equations needs only torch.
    from cpo.backbones.base import Noisy
    from cpo.batches import Batch
    from cpo.commands.cli import Stage
    from cpo.models import Model
    from cpo.settings import Json
    from cpo.variance import Settings


def denoising_error(epsilon: Tensor, prediction: Tensor) -> Tensor:
    """‖ε − ε_θ‖², as a mean over each example: Table 9's margins are on that scale. (B, ...) to (B,)."""
    return (epsilon.float() - prediction.float()).square().flatten(1).mean(1)


def errors(model: "Model", *inputs: "tuple[Noisy, Tensor]") -> list[Tensor]:
    """e = ‖ε − ε_model(x_t, c, t)‖² for each (x_t, c). An x_t knows its own t and ε."""
    predictions = model(*inputs)
    return [denoising_error(x_t.target, prediction) for (x_t, _), prediction in zip(inputs, predictions, strict=True)]


def difference(winner_error: Tensor, loser_error: Tensor) -> Tensor:
    """Eq. 8:  d = e(winner) − e(loser). Negative where the model prefers the winner."""
    return winner_error - loser_error


def dpo_loss(d_theta: Tensor, d_ref: Tensor, alpha: float) -> Tensor:
    """Eq. 5, and Eq. 7 when d compares conditions:  L = −log σ(−α (d_θ − d_ref))."""
    return -F.logsigmoid(-alpha * (d_theta - d_ref))


def dpo_gradient(d_theta: Tensor, d_ref: Tensor, alpha: float) -> Tensor:
    """Eq. 9:  ∇_θ L = α σ(α (d_θ − d_ref)) ∇_θ d_θ. Returns the factor before ∇_θ d_θ."""
    return alpha * cpo_weight(d_theta, d_ref, alpha)


def cpo_weight(d_theta: Tensor, d_ref: Tensor, alpha: float) -> Tensor:
    """Eq. 10:  λ_CPO = sg(σ(α (d_θ − d_ref))).

    The paper prints it without σ. That is 0 at the start, and Eq. 9 and the authors' code both have σ.
    """
    return torch.sigmoid(alpha * (d_theta - d_ref)).detach()


def hinge(d_theta: Tensor, margin: float | None) -> Tensor:
    """Eq. 10:  max(d_θ + m, 0). With no margin (Table 7), d_θ itself."""
    return d_theta if margin is None else F.relu(d_theta + margin)


def cpo_loss(d_theta: Tensor, d_ref: Tensor, alpha: float, margin: float | None) -> Tensor:
    """Eq. 10:  L_CPO = λ_CPO · max(d_θ + m, 0)."""
    return cpo_weight(d_theta, d_ref, alpha) * hinge(d_theta, margin)


def total_loss(cpo: Tensor, pretrain: Tensor, reg_weight: float) -> Tensor:
    """Eq. 11:  L_total = L_CPO + λ L_pretrain, where L_pretrain = e_θ(c^w) at a fresh t' and ε'."""
    return cpo + reg_weight * pretrain


def reversed_hinge(d_theta: Tensor, d_ref: Tensor, alpha: float, margin: float | None) -> Tensor:
    """Only in the authors' code, which mixes it into Eq. 10:  (1 − λ_CPO) · max(m − d_θ, 0)."""
    return (1 - cpo_weight(d_theta, d_ref, alpha)) * hinge(-d_theta, margin)


# Ours, not the paper's. They are the defaults wherever the paper's own were not tuned: docs/training.md.


def automatic_scale(d_ref: Tensor) -> tuple[float, float]:
    """α and m for a model that Table 9 does not cover. Both are in the units of d, so they follow its size.

    With r the root mean square of the reference's d, α = 1 / r and m = 3 r.
    """
    r = size_of(d_ref)
    return 1 / r, 3 * r


def size_of(d: Tensor) -> float:
    """The root mean square, to three digits, so that it does not depend on how batches were split."""
    return float(f"{d.square().mean().sqrt():.3g}")


def anchor(prediction: Tensor, reference: Tensor) -> Tensor:
    """L_anchor = the mean over channels of (the spatial mean of ε_θ − ε_ref)². (B, C, H, W) to (B,).

    A latent channel's mean is the image's overall colour, which Eq. 11 leaves free to drift.
    """
    return (prediction - reference).mean((2, 3)).square().mean(1)


def automatic_anchor(d_ref: Tensor) -> float:
    """The anchor's weight, 80 r. The more that winners and losers differ, the harder Eq. 10 pulls the colours away."""
    return 80 * size_of(d_ref)


def guided_loss(prediction: Tensor, reference: Tensor, uncontrolled: Tensor, w: float) -> Tensor:
    """L = ‖ε_θ(c) − [ε_ref(c) + w (ε_ref(c) − ε_base)]‖², where ε_base has no ControlNet.

    This is guidance distillation (Meng et al., 2023, arXiv:2210.03142), applied to the condition. Given x_t, the
    target holds neither ε nor a sampled loser, so both sources of variance in Appendix C are gone.
    """
    return denoising_error(reference + w * (reference - uncontrolled), prediction)


def guided_reward_loss(guided: Tensor, consistency: Tensor, weight: float) -> Tensor:
    """L = L_guided + λ log L_consistency, where L_consistency is ControlNet++'s, but on the model's own samples.

    A noised real image still shows its condition, so there the reward meets few of the sampler's mistakes. Rewarding
    a sample's last step follows DRaFT (Clark et al., 2024, arXiv:2309.17400). The logarithm takes the unit out of λ.
    """
    return guided + weight * (consistency + 1e-6).log()


# ControlNet++ (Li et al., 2024)


def consistency_loss(found: Tensor, wanted: Tensor) -> Tensor:
    """Table 2 of its supplement: squared error for edges and depth, cross-entropy for classes.

    Maps are (B, 1, H, W). Classes are logits (B, C, H, W) against integers (B, H, W), −1 where unlabelled.
    """
    if wanted.is_floating_point():
        return denoising_error(wanted, found)
    entropy = F.cross_entropy(found.float(), wanted, ignore_index=-1, reduction="none")
    return entropy.sum((1, 2)) / (wanted >= 0).sum((1, 2)).clamp_min(1)


def controlnet_plus_plus_loss(pretrain: Tensor, consistency: Tensor, weight: float) -> Tensor:
    """L = L_pretrain + λ L_consistency."""
    return pretrain + weight * consistency


def one_step_estimate(x_t: Tensor, prediction: Tensor, signal: Tensor, sigma: Tensor) -> Tensor:
    """Eq. 2 of its supplement:  x0' = (x_t − √(1 − ᾱ_t) ε_θ) / √ᾱ_t, with signal = √ᾱ_t and sigma = √(1 − ᾱ_t)."""
    return (x_t - sigma * prediction) / signal


# Appendix C


def score_variance(g: Tensor, v_ctrl: Tensor, v_nuis: Tensor, v_cross: Tensor) -> Tensor:
    """Eqs. 25 and 26:  Var[Δs] = gᵀ (V_ctrl + V_nuis + 2 V_cross) g. Eq. 27 is the case V_nuis = V_cross = 0."""
    return g @ (v_ctrl + v_nuis + 2 * v_cross) @ g


def linear_gaussian(strength: float, correlation: float, seed: int = 0, samples: int = 100_000) -> dict[str, float]:
    """A score that is linear in its input makes Eq. 20 exact. Returns Var[Δs] by Eq. 25 and by sampling.

    Δ_nuis is `strength` times as large as Δ_ctrl. DPO's variance falls below CPO's, which the
    proof overlooks, when 0 < strength < −2 correlation.
    """
    generator = torch.Generator().manual_seed(seed)
    g, mixing = torch.randn(8, generator=generator), torch.randn(8, 8, generator=generator)
    g /= (g @ mixing).norm()  # So that Eq. 27 gives 1.
    v_ctrl = mixing @ mixing.T
    control, independent = torch.randn(2, samples, 8, generator=generator) @ mixing.T
    nuisance = strength * (correlation * control + (1 - correlation**2) ** 0.5 * independent)
    return {
        "strength": strength,
        "correlation": correlation,
        "closed_form": score_variance(g, v_ctrl, strength**2 * v_ctrl, strength * correlation * v_ctrl).item(),
        "monte_carlo": ((control + nuisance) @ g).var().item(),
    }


def pair_difference(model: "Model", batch: "Batch") -> Tensor:
    """Eq. 8 for either method: a pair differs in its image (DPO) or in its condition (CPO)."""
    backbone = model.backbone
    x_w = x_l = batch.noisy(backbone)
    if batch.losing_image is not batch.image:
        x_l = batch.noisy_loser(backbone)
    return difference(*errors(model, (x_w, batch.condition), (x_l, batch.losing_condition)))


# The estimators. A signal-to-noise ratio is always one of powers, for one example:
#
#     SNR(x) = ‖E x‖² / E ‖x − E x‖²
#
# It does not change when x is rescaled, and 1 / SNR is the batch size at which the mean's noise equals its signal.


def variance_of_d(d: np.ndarray) -> dict[str, float]:
    """d is (curations, examples, draws of ε and t). The curations are different pairs for the same examples.

    By the law of total variance, the pooled variance that training meets has two parts:

        Var[d] = E[Var[d | example, ε, t]] + Var[E[d | example, ε, t]].

    Appendix C is about the first, in which only the pair changes.
    """
    values = {"mean": d.mean(), "variance": d.var(), "snr": d.mean() ** 2 / d.var()}
    if len(d) > 1:
        values["variance_fixed"] = d.var(axis=0, ddof=1).mean()
    return values


def variance_of_gradient(products: np.ndarray, squares: np.ndarray, examples_a_group: int) -> dict[str, float]:
    """With g_i the mean of ∇_θ d over a group of n examples, `products` are ⟨g_i, g_j⟩ for i ≠ j and `squares` ‖g_i‖².

    Different groups are independent, so without bias

        ‖E ∇d‖² = E ⟨g_i, g_j⟩,    E ‖∇d − E ∇d‖² = n (E ‖g_i‖² − ‖E ∇d‖²).
    """
    signal = products.mean()
    noise = examples_a_group * (squares.mean() - signal)
    return {"gradient_variance": noise, "gradient_snr": signal / noise}


def experiment(s: "Settings") -> "Json":
    """Appendix C measured three ways: in the linear model, on curated pairs, and on drawn pairs."""
    from cpo import variance

    with variance.start(s, pair_difference) as bench:
        cpo, dpo = bench.measure("cpo"), bench.measure("dpo")  # The same prompts, noises and timesteps for both.
        results = variance.compare(cpo, dpo, variance_of_d, variance_of_gradient, s.seed)
        strengths = [quarters / 4 for quarters in range(9)]
        correlations = (-0.75, 0.0, 0.5)
        results["linear"] = [linear_gaussian(strength, rho, s.seed) for rho in correlations for strength in strengths]
        results["sweep"] = bench.sweep()
        return bench.report(results)


def stage() -> "Stage[Settings, Json]":
    from cpo import variance
    from cpo.commands import cli

    return cli.Stage("loss", variance.defaults, experiment, tiny=True)


if __name__ == "__main__":
    stage().command()
