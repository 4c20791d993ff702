"""Compare an exported folder with what JAX computed. A script: it does not import kimijax.

Usage: check.py FOLDER EXPECTED.npz RESULT.json
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

try:
    import torch
    import transformers
except ImportError as error:
    print(error, file=sys.stderr)
    sys.exit(3)


class Routing:
    """Watches routers. Where a near tie fell the other way, it makes them follow JAX.

    Otherwise one harmless flip would change the logits of every later position.
    """

    def __init__(self) -> None:
        self.compared = self.near_ties = self.wrong = 0

    def watch(self, router: torch.nn.Module, choices: np.ndarray, near_tie: np.ndarray) -> None:
        wanted = torch.from_numpy(choices).flatten(0, 1).long()
        excused = torch.from_numpy(near_tie).flatten()

        def compare(module: Any, inputs: Any, output: Any) -> Any:
            logits, weights, chosen = output
            differs = (chosen.sort().values != wanted.sort().values).any(-1)
            self.compared += len(differs)
            self.near_ties += int((differs & excused).sum())
            self.wrong += int((differs & ~excused).sum())
            scores = logits.sigmoid().gather(1, wanted)
            followed = scores * weights.sum(-1, keepdim=True) / scores.sum(-1, keepdim=True)
            follow = (differs & excused)[:, None]
            return logits, followed.where(follow, weights), wanted.where(follow, chosen)

        router.register_forward_hook(compare)


def check(folder: str, expected_file: str) -> dict[str, Any]:
    expected = np.load(expected_file)
    # The only code in the folder is the model's, which kimijax has just put there.
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=True, output_loading_info=True
    )
    (model, loading), routing = loaded, Routing()
    for number, layer in enumerate(model.model.layers):
        if f"choices.{number}" in expected:
            routing.watch(layer.mlp.gate, expected[f"choices.{number}"], expected[f"ties.{number}"])
    with torch.no_grad():
        logits = model(torch.from_numpy(expected["tokens"]).long()).logits.numpy()
    unloaded = (*loading["missing_keys"], *loading["unexpected_keys"], *loading["mismatched_keys"])
    return {
        "logit_error": float(np.abs(logits - expected["logits"]).max()),
        "routings": routing.compared,
        "near_ties": routing.near_ties,
        "wrong_routings": routing.wrong,
        "unloaded": sorted(map(str, unloaded)),
        "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
    }


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(check(sys.argv[1], sys.argv[2])))
