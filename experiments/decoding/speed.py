"""Time greedy decoding of bench-hybrid beside transformers' `generate`, with the same weights.

Each side has a process of its own. They take turns, so a slow spell hits both alike.
"""

import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np

ROUNDS, PROMPT, NEW = 5, 32, 96
PROMPTS = np.random.default_rng(0).integers(0, 4096, (16, PROMPT))

Generate = Callable[[np.ndarray, int], list[list[int]]]


def save_random_model(folder: str) -> None:
    import torch
    import transformers

    from kimijax.export.hf.families import family_for
    from kimijax.train import load_run_config

    config = load_run_config("bench-hybrid").model
    settings = family_for(config).write(config)
    settings |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    torch.manual_seed(0)
    model = transformers.KimiLinearForCausalLM(transformers.KimiLinearConfig.from_dict(settings))
    model.save_pretrained(folder)


@functools.cache
def ours(folder: str) -> Generate:
    """Set up as `kimijax generate` does it. With no prefix cache, every prompt is read anew."""
    import kimijax
    from kimijax.decode import Engine, Request
    from kimijax.runtime import process

    process.reuse_cpu_memory()
    process.use_compile_cache()
    engine = Engine(kimijax.load(folder), max_length=1024, chunk=PROMPT, prefix_bytes=0)

    def generate(prompts: np.ndarray, count: int) -> list[list[int]]:
        requests = [Request(prompt, count, temperature=0) for prompt in prompts.tolist()]
        return [completion.tokens for completion in engine.generate(requests)]

    return generate


@functools.cache
def theirs(folder: str) -> Generate:
    """With our allocator settings, which help it on a machine whose page faults are slow."""
    import torch
    import transformers

    from kimijax.runtime.process import reuse_cpu_memory

    reuse_cpu_memory()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    @torch.inference_mode()
    def generate(prompts: np.ndarray, count: int) -> list[list[int]]:
        ids = torch.from_numpy(prompts)
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
        return model.generate(ids, max_new_tokens=count, **options)[:, PROMPT:].tolist()

    return generate


def measure(side: Callable[[str], Generate], folder: str, batch: int) -> tuple[float, float, list]:
    """Seconds for each step after the first token, seconds in all, and the tokens."""
    generate, times = side(folder), []
    for count in 1, NEW:
        began = time.perf_counter()
        tokens = generate(PROMPTS[:batch], count)
        times.append(time.perf_counter() - began)
    return (times[1] - times[0]) / (NEW - 1), times[1], tokens


def spread(ratios: np.ndarray) -> str:
    return f"{statistics.median(ratios):.1f}x ({ratios.min():.1f} to {ratios.max():.1f})"


def main() -> None:
    pool = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, pool() as first, pool() as second:
        second.submit(save_random_model, folder).result()
        print("| Batch | kimijax, ms | transformers, ms | Speed-up | With prompts | Equal rows |")
        print("|---|---|---|---|---|---|")
        for batch in 1, 16:
            rounds = [
                [p.submit(measure, side, folder, batch).result() for p, side in sides]
                for sides in [((first, ours), (second, theirs))] * (1 + ROUNDS)
            ][1:]
            times = np.array([[result[:2] for result in results] for results in rounds])
            step, whole = (times[:, 1] / times[:, 0]).T
            ms = 1e3 * np.median(times[:, :, 0], axis=0)
            equal = sum(a == b for a, b in zip(*(side[2] for side in rounds[0]), strict=True))
            figures = f"{ms[0]:.2f} | {ms[1]:.1f} | {spread(step)} | {spread(whole)}"
            print(f"| {batch} | {figures} | {equal} of {batch} |")


if __name__ == "__main__":
    main()
