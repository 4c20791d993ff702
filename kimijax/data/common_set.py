"""The common evaluation text of a study's arms, whatever each of them trains on."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from kimijax.data.config import DataConfig, TextConfig, TextSetConfig, texts_of
from kimijax.data.eval_text import Candidates

C = TypeVar("C", bound=TextConfig)

# Below these shares of the possible, shared text is a coincidence, and unseen text shows a leak.
_LEAST_SHARED = 1 / 16
_LEAST_UNSEEN = 1 / 4


@dataclasses.dataclass(frozen=True)
class CommonText:
    """An evaluation set on which all the arms of a study can be compared.

    Attributes:
        config: the set, for `data.eval` in every run.
        favours_baseline: whether the arms share no text, so that the set is the baseline's.
        datas: the arms' data, with `also_held_out` added where they would train on the set.
    """

    config: TextSetConfig
    sentence: str
    favours_baseline: bool
    datas: list[DataConfig]


def common_text(
    datas: Sequence[DataConfig],
    *,
    max_bytes: int,
    earlier: Sequence[Sequence[DataConfig]] = (),
    pretrained: Sequence[DataConfig] = (),
) -> CommonText | None:
    """Find the held-out text that the arms share, weighted by its smallest share in any arm.

    Args:
        datas: the data of each arm's last stage, with the baseline's first.
        earlier: for each arm, the data of its other stages.
        pretrained: what any starting weights were trained on.
    """
    if not all(data.text and data.format == datas[0].format for data in datas):
        return None
    pairs = zip(earlier or [()] * len(datas), datas, strict=True)
    arms, fixed = [texts_of([*before, data]) for before, data in pairs], texts_of(pretrained)

    def candidates(origins: Sequence[TextConfig]) -> Candidates:
        rest = (text for texts in (*arms, fixed) for text in texts if text not in origins)
        config = TextSetConfig(
            held_out_of=tuple(dict.fromkeys(origins)),
            unseen_by=tuple(dict.fromkeys(rest)),
            format=datas[0].format,
            max_bytes=max_bytes,
        )
        return Candidates(config, config.unseen_by, max_bytes)

    def holds_out_shared_text(text: TextConfig) -> bool:
        own, shared = (candidates([text, *rest]).size([text]) for rest in ((), texts_of(datas)))
        return shared >= max(_LEAST_SHARED * min(own, max_bytes), 1)

    # An arm that pools a single file with many documents may hold out none of that file.
    shared = next(filter(holds_out_shared_text, texts_of(datas)), None)
    origin, datas = shared or texts_of(datas)[0], list(datas)
    found = candidates([origin, *texts_of(datas if shared else ())])

    # An arm that holds out a smaller share leaves less text unseen, and that is no leak.
    least = min(data.held_out for data in datas) / origin.held_out
    enough = _LEAST_UNSEEN * min(least * found.size([origin, *fixed]), max_bytes)
    if origin.format == "text" and found.size() < enough:
        for index, texts in enumerate(arms):
            if found.size([origin, *texts]) < found.size([origin]):
                datas[index] = _aligned(datas[index], origin)
                arms[index] = [_aligned(text, origin) for text in texts]
        found = candidates([origin, *texts_of(datas if shared else ())])

    if not (sample := found.sample()):
        return None
    size = sum(len(document.encode()) for document in sample)
    kind = "conversations" if origin.format == "chat" else "text"
    what = (
        f"the held-out {kind} that all arms have in common, each part weighted by its smallest "
        "share in any arm"
        if shared
        else f"the baseline's held-out {kind}, as the arms have none in common"
    )
    sentence = f"All arms are scored on the same {size:,} bytes, which none trained on: {what}."
    return CommonText(found.config, sentence, not shared, datas)


def _aligned(config: C, origin: TextConfig) -> C:
    if config.format == "chat":
        return config
    return config.model_copy(update={"also_held_out": (*config.also_held_out, origin)})
