"""An export's README.md: how to load the model, how it was made, and the parity figure."""

import textwrap
from pathlib import Path

from kimijax.config import Raw, to_yaml
from kimijax.export.families import Family
from kimijax.export.saved import SavedModel, SavedRun
from kimijax.export.tensors import Precision
from kimijax.export.verify import Verification

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [kimijax]
---

# A language model exported by kimijax

The weights are in {precision}, for the class `{architecture}`{code_note}.

## Use

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."
model = AutoModelForCausalLM.from_pretrained(folder{trust})
{generation}```

## Parity with JAX

{verification}

To reproduce that figure, load with `dtype="float32"`.

## Set-up

{setup}"""

_GENERATION = """\
# To have a special token's spelling read as that token, pass split_special_tokens=False.
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
inputs = tokenizer("Once upon a time", return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=40)[0]))
"""


def model_card(
    saved: SavedModel,
    family: Family,
    precision: Precision,
    verification: Verification,
    has_tokenizer: bool,
) -> str:
    trust = ", trust_remote_code=True" if family.code else ""
    # Indented, so that names and messages are shown as they are and never read as Markdown.
    return _CARD.format(
        precision=precision,
        architecture=family.architecture,
        code_note=f" in `{family.code[0].name}`" if family.code else " of transformers",
        trust=trust,
        generation=_GENERATION.format(trust=trust) if has_tokenizer else "",
        verification=textwrap.indent(textwrap.fill(verification.summary(), 96), "    "),
        setup=textwrap.indent(to_yaml(_setup(saved)), "    "),
    )


def _setup(saved: SavedModel) -> Raw:
    setup: Raw = {"imported_from": saved.origin.name} if saved.origin else {}
    if isinstance(saved, SavedRun) and (record := saved.folder.record()) and record.steps:
        run, step = saved.run, int(saved.checkpoint.name)
        # The card is for handing on, so it leaves out where things lie on this machine.
        sources = [Path(source.path).name for source in run.data.sources]
        setup["training"] = {
            "status": record.status,
            "parameters": record.params,
            "active_parameters": record.params_active,
            "steps": f"{step} of {record.steps}",
            "tokens": step * run.train.batch_size * run.train.seq_len,
            "batch_size": run.train.batch_size,
            "seq_len": run.train.seq_len,
            "seed": run.seed,
            "data": run.data.task.to_raw() if run.data.task else sources,
            "held_out_loss": record.loss,
            "held_out_bits_per_byte": record.bits_per_byte,
        }
        setup["optimizer"] = run.optimizer.to_raw()
    model = saved.config.to_raw()
    used = {*saved.config.pattern, saved.config.last_mixer}
    model["mixers"] = {name: mixer for name, mixer in model["mixers"].items() if name in used}
    return setup | {"model": model}
