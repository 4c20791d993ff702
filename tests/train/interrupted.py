import pytest

from kimijax.train import loop, train


def train_until(step, config, out):
    """Stops as a second Ctrl-C does, without saving."""
    log = loop.Trainer.log

    def interrupt(trainer, *arguments):
        log(trainer, *arguments)
        if trainer.step == step:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Trainer, "log", interrupt)
        train(config, out)
