"""All the data of a stage of RL."""

from collections.abc import Callable, Iterable, Iterator

from kimijax.config.base import digest
from kimijax.data import Batch, Corpus
from kimijax.data.splits.examples import Seen
from kimijax.rl.config import RlConfig
from kimijax.rl.tasks import task_pools


class RlCorpus(Corpus):
    """Its environments' tasks, beside the `text` that gives the held-out loss and any PTX."""

    def __init__(self, text: Corpus, config: RlConfig, share: float, before: Seen) -> None:
        super().__init__(text.tokenizer, text.parts, text.config)
        self.text = text
        self.train_tokens, self.held_out_tokens = text.train_tokens, text.held_out_tokens
        self.pools, self.seen = task_pools(config.environments, share, before)
        tasks = {name: pool.fingerprint for name, pool in self.pools.items()}
        self.fingerprint = f"{text.fingerprint}-{digest(tasks)}"

    @property
    def contents(self) -> str:
        """Arms may differ in their tasks, which is then what a study compares."""
        return self.text.contents

    def epochs(self, tokens: int) -> float:
        return self.text.epochs(tokens)

    def check_length(self, seq_len: int) -> None:
        self.text.check_length(seq_len)

    def eval_batches(self, *, batch_size: int, seq_len: int, max_tokens: int) -> Iterator[Batch]:
        return self.text.eval_batches(batch_size=batch_size, seq_len=seq_len, max_tokens=max_tokens)

    def reader(self, seed: int, seq_len: int) -> Callable[[Iterable[int]], Batch]:
        return self.text.reader(seed, seq_len)
