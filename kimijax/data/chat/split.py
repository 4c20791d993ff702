"""Which prompts are held out. SFT and RL agree on it, so neither trains on the other's."""

import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from kimijax.data.chat.images import content_of, images_of
from kimijax.data.chat.messages import Message
from kimijax.data.documents import lottery
from kimijax.errors import UserError


def ticket(messages: Sequence[Message]) -> float:
    """A number in [0, 1) that depends only on what the user says, or else only on what they show.

    So the questions about one picture all fall on one side, wherever its file lies.
    """
    said = [m for m in messages if m.get("role") == "user"]
    shown = [hashlib.sha256(content_of(image)).hexdigest() for image in images_of(said)]
    return lottery(ascii(shown or [m.get("content") for m in said]))


def held_out(tickets: Float[np.ndarray, " n"], share: float, name: str) -> Bool[np.ndarray, " n"]:
    """Those under `share`, but at least the lowest and never the highest."""
    if not len(tickets) or tickets.min() == tickets.max():
        raise UserError(
            f"{name} needs two different prompts or more, so that one can be held out. "
            "Those that show the same images count as one."
        )
    return (tickets == tickets.min()) | ((tickets < share) & (tickets < tickets.max()))
