"""--export: the conditions and prompts, for another method to generate from."""

import json
from dataclasses import replace

from PIL import Image

from cpo import images, presets
from cpo.data import inputs
from cpo.data.examples import with_usable_conditions
from cpo.evaluation import generated
from cpo.runtime import runs
from cpo.runtime.writing import write
from cpo.settings import EvaluationOptions, Json

RESUME_POLICY = runs.ResumePolicy("export", work=())  # An export reuses nothing, so it may replace any other.


def export(s: EvaluationOptions) -> Json:
    """conditions/NNNNNN.png and prompts.jsonl, which names the files that --generated expects."""
    s = replace(s, out=s.export)
    with runs.start(RESUME_POLICY, s) as run:
        data = inputs.open_images(run, s, presets.task(s, run.world.device), "Exporting", "validation")
        run.record()
        listing = run.folder / "prompts.jsonl"
        run.world.on_first(lambda: listing.unlink(missing_ok=True))  # An older list would not fit the new conditions.
        lines = {}
        for examples in data.batches(run.world.for_this_rank(data.groups(s.batch_size))):
            for example in with_usable_conditions(data.task, examples):
                condition = f"conditions/{example.index:06}.png"
                write(run.folder / condition, images.png(Image.fromarray(example.c)))
                outputs = [f"{generated.stem(example, sample)}.png" for sample in range(s.samples)]
                row = {"id": example.id, "prompt": example.prompt, "condition": condition, "outputs": outputs}
                lines[example.index] = json.dumps(row) + "\n"
        lines = run.world.merge(lines)
        run.world.on_first(lambda: write(listing, "".join(lines.values())))
        run.world.say(f"Wrote {len(lines):,} conditions and prompts to {run.folder}.")
        return {"prompts": len(lines)}
