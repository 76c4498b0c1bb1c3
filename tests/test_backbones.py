"""Our split passes and samplers against stock diffusers."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import CPU, common, data, run, settings, weights
from PIL import Image
from safetensors.torch import load_file, save_file

import train
from cpo import batches, presets
from cpo.batches import MicroBatch
from cpo.errors import UserError
from cpo.miniature import FOLDER
from cpo.models import Model
from cpo.objectives import OBJECTIVES, Models
from cpo.runtime import hub

STACKS = {"sd15": "sd", "sdxl": "sdxl", "dinov2": "sd", "flux": "flux"}
PIPELINES = {
    "sd15": diffusers.StableDiffusionControlNetPipeline,
    "sdxl": diffusers.StableDiffusionXLControlNetPipeline,
}


def load(name, base, **changes):
    return presets.backbone(common("pose", name, base_model=str(base), resolution=64, **changes), CPU)


def steered(backbone, controlnet):
    return Model(backbone, backbone.load_controlnet(str(controlnet)))


def examples(count=2):
    return data("scenes:test", "pose").examples(range(count))


def stock_inputs(backbone, shown):
    noise = backbone.starting_noise([(example.index, 1) for example in shown])
    return [e.prompt for e in shown], [Image.fromarray(e.c) for e in shown], noise


def stock_pipeline(name, base):
    controlnet = diffusers.ControlNetModel.from_pretrained(base / "control")
    return PIPELINES[name].from_pretrained(base, controlnet=controlnet)


def training_inputs(model, name, flags, source, count):
    """Settings, models whose policy is still the reference, and a batch."""
    base = model(STACKS[name])
    flags += f" --backbone {name} --base-model {base} --controlnet {base}/control --adapter {model('dinov2')}"
    s = settings("train", f"--task canny --resolution 64 {flags}")
    backbone, opened = presets.backbone(s, CPU), data(source)
    policy, reference = backbone.load_controlnet(s.controlnet, trainable=True), backbone.load_reference(s.controlnet)
    (batch,) = batches.stream(opened, backbone, [MicroBatch(1, range(count), count)])
    return s, Models(backbone, Model(backbone, policy), Model(backbone, reference), opened.task), batch


def gradient(losses, net):
    trained = [p for p in net.parameters() if p.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(losses.mean(), trained, materialize_grads=True)])


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize(("cfg", "negative", "scale"), [(7.5, "", 1.0), (3.0, "blue sky", 0.6), (1.0, "", 1.0)])
def test_sampler_matches_the_stock_pipeline(model, name, cfg, negative, scale):
    base, shown = model(STACKS[name]), examples()
    backbone = load(name, base, sampler_steps=6, negative_prompt=negative, control_scale=scale)
    ours = steered(backbone, base / "control").generate(shown, 1, cfg)
    pipeline = stock_pipeline(name, base)
    pipeline.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipeline.scheduler.config)
    prompts, conditions, noise = stock_inputs(backbone, shown)
    options = {"guidance_scale": cfg, "controlnet_conditioning_scale": scale, "num_inference_steps": 6}
    options["negative_prompt"] = [negative] * 2 if negative else None
    theirs = pipeline(prompts, image=conditions, latents=noise, **options).images
    assert np.std(ours) > 10
    assert np.abs(np.stack(theirs).astype(int) - ours).max() <= 1


def test_flux_sampler_matches_the_stock_pipeline(model):
    backbone, shown = load("flux", model("flux"), sampler_steps=4, control_scale=0.8), examples()
    ours = steered(backbone, model("flux") / "control").generate(shown, 1, 3.5)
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


SOURCES = {
    "cpo": "miniature:pairs/canny/cpo-0",
    "dpo": "miniature:pairs/canny/dpo-0",
    "reward": "scenes:test",
    "diffusion": "scenes:test",
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("objective", SOURCES)
def test_tuned_step_matches_plain_diffusers_calls(model, name, objective):
    flags = f"--objective {objective} --beta 200 --margin 0.002 --reg-weight 0.3 --reward-weight 5 --reward-max-t 999"
    s, models, batch = training_inputs(model, name, f"{flags} --anchor 0 --regulariser fresh", SOURCES[objective], 4)
    policy, reference = models.policy.net, models.reference.net
    with torch.no_grad():
        for p in policy.parameters():
            p += 0.02 * torch.randn_like(p)
    ours = OBJECTIVES[objective].terms(models, batch, s)["loss"]

    stock, opened = stock_pipeline(name, model(STACKS[name])), data(SOURCES[objective])
    scheduler = diffusers.DDPMScheduler.from_config(stock.scheduler.config)
    prompts = [batches.example_at(opened, s.seed, position).prompt for position in batch.positions]
    encoded = stock.encode_prompt(prompts, device=CPU, num_images_per_prompt=1, do_classifier_free_guidance=False)
    text = {"encoder_hidden_states": encoded[0]}
    if name == "sdxl":
        text["added_cond_kwargs"] = {"text_embeds": encoded[2], "time_ids": torch.tensor([[64, 64, 0, 0, 64, 64]] * 4)}

    def predict(net, image, condition, draw):
        posterior = stock.vae.encode(2 * image - 1).latent_dist
        x0 = (posterior.mean + posterior.std * batch.vae_noise) * stock.vae.config.scaling_factor
        x_t = scheduler.add_noise(x0, draw.epsilon, draw.t)
        down, mid = net(x_t, draw.t, controlnet_cond=condition, return_dict=False, **text)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
        return x_t, stock.unet(x_t, draw.t, **residuals, **text).sample

    def error(net, image=batch.image, condition=batch.condition, draw=batch.draw):
        return F.mse_loss(predict(net, image, condition, draw)[1], draw.epsilon, reduction="none").mean((1, 2, 3))

    def d(net):
        return error(net) - error(net, batch.losing_image, batch.losing_condition)

    if objective == "cpo":
        weight = (100 * (d(policy) - d(reference))).sigmoid().detach()
        expected = weight * (d(policy) + 0.002).relu() + 0.3 * error(policy, draw=batch.fresh_draw)
    elif objective == "dpo":
        expected = -(-100 * (d(policy) - d(reference))).sigmoid().log()
    else:
        expected = error(policy)
    if objective == "reward":
        scheduler.register_to_config(clip_sample=False)
        steps = zip(*predict(policy, batch.image, batch.condition, batch.draw), batch.draw.t, strict=True)
        x0 = torch.stack([scheduler.step(noise, t, x_t).pred_original_sample for x_t, noise, t in steps])
        estimates = (stock.vae.decode(x0 / stock.vae.config.scaling_factor).sample / 2 + 0.5).clamp(0, 1)
        found, wanted = models.task.reward(models.task.model(s.reward_model), estimates, batch.image, batch.labels)
        expected = expected + 5 * train.loss.consistency_loss(found, wanted)
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-5)
    ours, theirs = gradient(ours, policy), gradient(expected, policy)
    assert (ours - theirs).norm() < 2e-3 * theirs.norm()


@pytest.mark.parametrize("name", STACKS)
def test_in_half_precision_the_reference_rounds_as_the_policy_does(model, name):
    flags = "--precision bfloat16 --recipe paper --regulariser shared"
    s, models, batch = training_inputs(model, name, flags, SOURCES["cpo"], 1)
    assert train.cpo(models, batch, s)["weight"].tolist() == [0.5]


@pytest.mark.parametrize("name", STACKS)
def test_sampling_in_half_precision_needs_no_autocast_and_stays_close(model, name):
    base, pictures = model(STACKS[name]), {}
    for precision in ("float32", "bfloat16"):
        backbone = load(name, base, sampler_steps=2, precision=precision, adapter=str(model("dinov2")))
        generator = steered(backbone, base / "control")
        with backbone.autocast(generator.net):
            assert not torch.is_autocast_enabled("cpu")
        pictures[precision] = generator.generate(examples(1), 0, 2.0)[0].astype(int)
    assert 0 < np.abs(pictures["float32"] - pictures["bfloat16"]).mean() < 5


def test_sdxl_survives_a_vae_that_overflows_in_float16(model):
    backbone = load("sdxl", model("sdxl"), sampler_steps=1, precision="float16")
    for half in (backbone.vae.encoder, backbone.vae.decoder):
        half.conv_in.weight.data *= 1e6
    assert backbone.denoiser.dtype == torch.float16
    assert backbone.encode(torch.rand(1, 3, 64, 64), 0.0).isfinite().all()
    assert np.std(steered(backbone, model("sdxl") / "control").generate(examples(1), 0, 1.0)) > 1


@pytest.mark.parametrize("name", STACKS)
def test_recomputing_activations_keeps_fewer_and_changes_no_gradient(model, name):
    s, models, batch = training_inputs(model, name, "--recipe paper --beta 200 --margin 1", SOURCES["cpo"], 1)

    def measure():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(1) or tensor, lambda tensor: tensor):
            losses = train.cpo(models, batch, s)["loss"]
        return len(kept), gradient(losses, models.policy.net)

    kept, expected = measure()
    models.backbone.save_memory(models.policy.net)
    still_kept, found = measure()
    assert still_kept < 0.7 * kept
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", STACKS)
def test_a_new_controlnet_has_no_effect_but_can_learn(model, name):
    s, models, batch = training_inputs(model, name, "--objective diffusion", "scenes:test", 1)
    backbone = models.backbone
    net = backbone.load_controlnet(hub.NEW, trainable=True)
    x_t = backbone.noisy(backbone.encode(batch.image, 0.0), *batch.draw, batch.text)
    unsteered = backbone.predict(models.policy.net, x_t, backbone.hint(models.policy.net, batch.condition), scale=0.0)
    torch.testing.assert_close(Model(backbone, net)((x_t, batch.condition))[0], unsteered)
    assert gradient(train.diffusion(models._replace(policy=Model(backbone, net)), batch, s)["loss"], net).any()

    torch.manual_seed(1)  # As on another process.
    backbone.save_controlnet(net, backbone.load_controlnet(hub.NEW).state_dict(), Path("saved"))
    saved = backbone.load_controlnet("saved").state_dict()
    assert all(torch.equal(tensor, saved[key]) for key, tensor in net.state_dict().items())
    assert str(model("sd").parent) not in Path("saved/config.json").read_text()


@pytest.mark.parametrize("name", PIPELINES)
def test_a_new_controlnet_copies_the_unet_before_it_is_rounded(model, name):
    base = model(STACKS[name])
    net = load(name, base, precision="bfloat16").load_controlnet(hub.NEW, trainable=True).state_dict()
    unet = hub.read_weights(str(base / "unet"))
    encoder = [key for key in unet if not key.startswith(("up_blocks", "conv_out", "conv_norm_out"))]
    assert all(torch.equal(net[key], unet[key]) for key in encoder)


def test_output_loads_in_the_stock_pipeline(triplets):
    out = run("train", f"--tiny --data {triplets} --steps 2 --batch-size 2 --val-data none")
    controlnet = diffusers.ControlNetModel.from_pretrained(out / "controlnet")
    base = FOLDER / "stable-diffusion"
    pipeline = diffusers.StableDiffusionControlNetPipeline.from_pretrained(base, controlnet=controlnet)
    condition = Image.fromarray(examples(1)[0].c)
    assert pipeline("red shirt", condition, num_inference_steps=2).images[0].size == (64, 64)
    assert all(w.dtype == torch.float32 and torch.equal(w, controlnet.state_dict()[k]) for k, w in weights(out).items())


def test_a_compiled_sampler_pads_a_short_batch(model, monkeypatch):
    backbone = load("sd15", model("sd"), sampler_steps=2, compile="on")
    generator, shown, shapes = steered(backbone, model("sd") / "control"), examples(3), set()
    expected = generator.generate(shown, 0, 2.0)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr("cpo.runtime.support.compiler_fault", lambda device: "")
    monkeypatch.setattr(torch.nn.Module, "compile", lambda block, **_: block.register_forward_hook(note))

    def note(block, inputs, output):
        shapes.add(len(inputs[0]))

    backbone.compile_for_sampling([generator.net], 3, batch_size=2)
    found = generator.generate(shown[:2], 0, 2.0) + generator.generate(shown[2:], 0, 2.0)
    assert shapes == {2, 4}  # The VAE's batch, and the guided one.
    assert np.abs(np.stack(found).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("backbone", "base", "cause"), [("sd15", "sd", "latents' size"), ("flux", "flux", "in_channels")]
)
def test_a_controlnet_that_does_not_fit_is_named(model, backbone, base, cause):
    with pytest.raises(UserError, match=f"does not fit.*{cause}"):
        load(backbone, model(base)).load_controlnet("miniature:controlnet-pose")


def test_sd15_and_sdxl_are_not_mistaken_for_each_other(model):
    with pytest.raises(UserError, match="not built like --backbone sd15"):
        load("sd15", model("sdxl"))
    with pytest.raises(UserError, match="lacks.*text_encoder_2"):
        load("sdxl", model("sd"))
    with pytest.raises(UserError, match="does not fit.*cross_attention_dim"):
        load("sdxl", model("sdxl")).load_controlnet(str(model("sd") / "control"))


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
