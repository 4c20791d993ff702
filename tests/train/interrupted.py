import pytest

from kimijax.train import loop, train


def train_until(step, config, out):
    """Stops as a second Ctrl-C does, without saving."""
    review = loop._Trainer._review

    def interrupt(trainer, *arguments):
        review(trainer, *arguments)
        if trainer.step == step:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop._Trainer, "_review", interrupt)
        train(config, out)
