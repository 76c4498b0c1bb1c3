"""Our split passes and samplers against stock diffusers."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import CPU, data, run, settings, weights
from PIL import Image
from safetensors.torch import load_file, save_file

import train
from cpo import batches, hub
from cpo.backbones import BACKBONES
from cpo.errors import UserError
from cpo.miniature import FOLDER
from cpo.settings import common


def load(name, base, **changes):
    return BACKBONES[name](common("pose", backbone=name, base_model=str(base), resolution=64, **changes), CPU)


def examples(count=2):
    return list(map(data("scenes:test", "pose").parse, range(count)))


def stock_inputs(backbone, shown):
    noise = backbone.starting_noise([(example.index, 1) for example in shown])
    return [e.prompt for e in shown], [Image.fromarray(e.conditions[0]) for e in shown], noise


@pytest.mark.parametrize(("cfg", "negative", "scale"), [(7.5, "", 1.0), (3.0, "blue sky", 0.6), (1.0, "", 1.0)])
def test_sampler_matches_the_stock_pipeline(model, cfg, negative, scale):
    backbone, shown = (
        load("sd15", model("sd"), sampler_steps=6, negative_prompt=negative, control_scale=scale),
        examples(),
    )
    ours = backbone.generate(backbone.load_controlnet(str(model("sd") / "control")), shown, 1, cfg)
    controlnet = diffusers.ControlNetModel.from_pretrained(model("sd") / "control")
    pipeline = diffusers.StableDiffusionControlNetPipeline.from_pretrained(model("sd"), controlnet=controlnet)
    pipeline.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipeline.scheduler.config)
    prompts, conditions, noise = stock_inputs(backbone, shown)
    options = {"guidance_scale": cfg, "negative_prompt": [negative] * 2, "controlnet_conditioning_scale": scale}
    theirs = pipeline(prompts, conditions, latents=noise, num_inference_steps=6, **options).images
    assert np.std(ours) > 10
    assert np.abs(np.stack(theirs).astype(int) - ours).max() <= 1


def test_flux_sampler_matches_the_stock_pipeline(model):
    backbone, shown = load("flux", model("flux"), sampler_steps=4, control_scale=0.8), examples()
    ours = backbone.generate(backbone.load_controlnet(str(model("flux") / "control")), shown, 1, 3.5)
    controlnet = diffusers.FluxControlNetModel.from_pretrained(model("flux") / "control")
    pipeline = diffusers.FluxControlNetPipeline.from_pretrained(model("flux"), controlnet=controlnet)
    prompts, conditions, noise = stock_inputs(backbone, shown)
    options = {"latents": pipeline._pack_latents(noise, *noise.shape), "height": 64, "width": 64, "guidance_scale": 3.5}
    options |= {"num_inference_steps": 4, "controlnet_conditioning_scale": 0.8}
    theirs = pipeline(prompts, control_image=conditions, **options).images
    assert np.std(ours) > 10
    assert np.abs(np.stack(theirs).astype(int) - ours).max() <= 1


def test_flow_matching_target_and_timesteps(model):
    backbone = load("flux", model("flux"))
    noisy = backbone.noisy(torch.full((1, 1, 1, 1), 2.0), torch.full((1, 1, 1, 1), -1.0), torch.tensor([250.0]), [])
    assert (noisy.x_t.item(), noisy.target.item()) == (1.25, -3)
    # 0.8413 is one standard deviation, and sigmoid(1) = 0.731.
    assert backbone.timesteps(torch.tensor([0.0, 0.5, 0.8413])).tolist() == pytest.approx([1000, 500, 269])


@pytest.mark.parametrize("objective", ["cpo", "dpo"])
def test_tuned_step_matches_plain_diffusers_calls(model, objective):
    base = model("sd")
    flags = f"--objective {objective} --base-model {base} --resolution 64 --beta 200 --margin 0.002 --reg-weight 0.3"
    s = settings("train", flags)
    backbone = BACKBONES["sd15"](s, CPU)
    policy, reference = (backbone.load_controlnet(str(base / "control"), trainable) for trainable in (True, False))
    with torch.no_grad():
        for p in policy.parameters():
            p += 0.02 * torch.randn_like(p)
    shown = list(map(data(f"miniature:pairs/pose/{objective}-0", "pose", ("triplets", "pairs")).parse, range(6)))
    batch = batches.collate(shown, backbone, 1, range(6), 6, 0.0)
    terms = train.OBJECTIVES[objective].terms(train.Models(backbone, policy, reference, None), batch, s)
    ours = torch.autograd.grad(terms["loss"].mean(), list(policy.parameters()))

    stock = diffusers.StableDiffusionPipeline.from_pretrained(base)
    scheduler = diffusers.DDPMScheduler.from_config(stock.scheduler.config)
    text = stock.encode_prompt([example.prompt for example in shown], CPU, 1, False)[0]

    def error(net, side, draw=0):
        posterior = stock.vae.encode(2 * batch.images[side] - 1).latent_dist
        x0 = (posterior.mean + posterior.std * batch.vae_noise) * stock.vae.config.scaling_factor
        noise, t = batch.noise[draw], batch.t[draw]
        x_t = scheduler.add_noise(x0, noise, t)
        down, mid = net(x_t, t, text, batch.conditions[side], return_dict=False)
        output = stock.unet(x_t, t, text, down_block_additional_residuals=down, mid_block_additional_residual=mid)
        return F.mse_loss(output.sample, noise, reduction="none").mean((1, 2, 3))

    d_theta, d_ref = (error(net, 0) - error(net, -1) for net in (policy, reference))
    if objective == "cpo":
        expected = (100 * (d_theta - d_ref)).sigmoid().detach() * (d_theta + 0.002).relu() + 0.3 * error(policy, 0, 1)
    else:
        expected = -(-100 * (d_theta - d_ref)).sigmoid().log()
    torch.testing.assert_close(terms["loss"], expected, rtol=1e-3, atol=1e-5)
    theirs = torch.autograd.grad(expected.mean(), list(policy.parameters()))
    ours, theirs = (torch.cat([part.flatten() for part in parts]) for parts in (ours, theirs))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_output_loads_in_the_stock_pipeline(triplets):
    out = run("train", f"--tiny --data {triplets} --steps 2 --batch-size 2 --val-data none")
    controlnet = diffusers.ControlNetModel.from_pretrained(out / "controlnet")
    base = FOLDER / "stable-diffusion"
    pipeline = diffusers.StableDiffusionControlNetPipeline.from_pretrained(base, controlnet=controlnet)
    condition = Image.fromarray(examples(1)[0].conditions[0])
    assert pipeline("red shirt", condition, num_inference_steps=2).images[0].size == (64, 64)
    assert all(w.dtype == torch.float32 and torch.equal(w, controlnet.state_dict()[k]) for k, w in weights(out).items())


def test_a_compiled_sampler_pads_a_short_batch(model, monkeypatch):
    backbone = load("sd15", model("sd"), sampler_steps=2, compile="on")
    net, shown, shapes = backbone.load_controlnet(str(model("sd") / "control")), examples(3), set()
    expected = backbone.generate(net, shown, 0, 2.0)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda block, **_: block.register_forward_hook(note))

    def note(block, inputs, output):
        shapes.add(len(inputs[0]))

    backbone.compile_for_sampling([net], 3, batch_size=2)
    found = backbone.generate(net, shown[:2], 0, 2.0) + backbone.generate(net, shown[2:], 0, 2.0)
    assert shapes == {2, 4}  # The VAE's batch, and the guided one.
    assert np.abs(np.stack(found).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("backbone", "base", "cause"), [("sd15", "sd", "latents' size"), ("flux", "flux", "in_channels")]
)
def test_a_controlnet_that_does_not_fit_is_named(model, backbone, base, cause):
    with pytest.raises(UserError, match=f"does not fit.*{cause}"):
        load(backbone, model(base)).load_controlnet("miniature:controlnet-pose")


def check_adapter(model, adapter):
    backbone = load("dinov2", model("sd"), adapter=adapter)
    net = backbone.load_controlnet(str(model("sd") / "control"), trainable=True)
    plain = diffusers.ControlNetModel.from_pretrained(model("sd") / "control").controlnet_cond_embedding
    condition = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(backbone.hint(net, condition), plain(condition))

    torch.nn.init.normal_(net.dino.conv_out.weight, std=0.1)
    enlarged = F.interpolate(condition, 8 * 14, mode="bicubic", align_corners=True)
    patches = transformers.Dinov2Model.from_pretrained(adapter)(2 * enlarged - 1).last_hidden_state[:, 1:]
    expected = plain(condition) + net.dino.conv_out(patches).transpose(1, 2).reshape(2, 16, 8, 8)
    torch.testing.assert_close(backbone.hint(net, condition), expected, atol=1e-4, rtol=1e-4)

    backbone.save_controlnet(net, net.state_dict(), Path("saved"))
    torch.testing.assert_close(
        backbone.hint(backbone.load_controlnet("saved"), condition), expected, atol=1e-4, rtol=1e-4
    )
    assert "dino.model.encoder.layer.0.attention.attention.query.weight" in hub.read_weights("saved")
    with pytest.raises(UserError, match="use --backbone dinov2"):
        load("sd15", model("sd")).load_controlnet("saved")
    return backbone, condition, expected


def test_dinov2_adapter(model):
    check_adapter(model, str(model("dinov2")))


def test_real_dinov2_and_a_checkpoint_as_released(model):
    try:
        published = hub.read_weights("facebook/dinov2-small")
    except UserError:
        pytest.skip("facebook/dinov2-small could not be downloaded")
    backbone, condition, expected = check_adapter(model, "facebook/dinov2-small")
    file = "saved/diffusion_pytorch_model.safetensors"
    ours = {key: tensor.clone() for key, tensor in load_file(file).items() if not key.startswith("dino.model.")}
    save_file(ours | {f"dino.model.{key}": tensor for key, tensor in published.items()}, file)
    config = json.loads((model("sd") / "control/config.json").read_text())
    Path("saved/config.json").write_text(json.dumps(config | {"adapter_size": "small", "cross_attention_dim": 1280}))
    torch.testing.assert_close(
        backbone.hint(backbone.load_controlnet("saved"), condition), expected, atol=1e-4, rtol=1e-4
    )
