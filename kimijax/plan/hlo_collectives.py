"""Counting the collectives in the text of a compiled program, loops included."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator

_KINDS = "all-gather|all-reduce|reduce-scatter|ragged-all-to-all|all-to-all|collective-permute"
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\n(.*?)^}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Total:
    """`bytes_sent` is from one device, by ring algorithms. Experts count as evenly loaded."""

    count: int
    bytes_sent: int


def in_program(text: str, devices: int) -> dict[str, Total]:
    """By kind, over one run of the program. A loop of unknown length counts once."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}
    (entry,) = (name for is_entry, name, _ in found if is_entry)
    counts: collections.Counter[str] = collections.Counter()
    sent: dict[str, float] = collections.defaultdict(float)
    for kind, times, size in _walk(entry, bodies, devices, set()):
        counts[kind] += times
        sent[kind] += times * size
    return {kind: Total(counts[kind], round(sent[kind])) for kind in sorted(counts)}


def _walk(
    name: str, bodies: dict[str, str], devices: int, chains: set[str]
) -> Iterator[tuple[str, int, float]]:
    """Each collective that a computation runs: its kind, how often, and the bytes of one run."""
    instructions = _INSTRUCTION.findall(bodies[name])
    shapes = {result: shape for result, shape, *_ in instructions}
    for _, _, opcode, operands, attributes in instructions:
        if collective := re.fullmatch(f"({_KINDS})(-start)?", opcode):
            # A TPU spreads one collective over a chain of fusions, each of which shows it.
            chain = re.findall(r'chain_id="(\d+)"', attributes)
            if chains.isdisjoint(chain):
                chains.update(chain)
                fused = name.startswith("all-reduce-scatter")
                kind = "reduce-scatter" if fused else collective[1]
                sizes = [_bytes(shapes[operand]) for operand in re.findall(r"%([^,\s]+)", operands)]
                yield kind, 1, _sent(kind, sizes, _group_size(attributes, devices))
        elif not opcode.endswith(("-done", "-update")):
            trips = _trips(attributes, bodies) if opcode == "while" else 1
            for callee in re.findall(r"\b(?:calls|body|to_apply)=%([^,\s]+)", attributes):
                for kind, times, size in _walk(callee, bodies, devices, chains):
                    yield kind, trips * times, size


def _sent(kind: str, operands: list[float], group: int) -> float:
    leaving = 1 - 1 / group
    return {
        "all-gather": sum(operands) * (group - 1),
        "all-reduce": 2 * sum(operands) * leaving,
        "ragged-all-to-all": min(operands[:2]) * leaving,  # the other buffer has room to spare
        "collective-permute": operands[0],
    }.get(kind, sum(operands) * leaving)


def _bytes(shape: str) -> float:
    """Of a shape such as bf16[8,128]{1,0}, or of a tuple of them."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) / 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in arrays
    )


def _trips(attributes: str, bodies: dict[str, str]) -> int:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes):
        return int(known[1])
    (condition,) = re.findall(r"condition=%([^,\s]+)", attributes)
    bounds = re.findall(r"= s32\[\]\S* constant\((\d+)\)", bodies[condition])
    return int(bounds[0]) if len(bounds) == 1 else 1


def _group_size(attributes: str, devices: int) -> int:
    """Groups are written out in full, as a reshaped range, or as axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if reshaped := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(reshaped[1])
    if on_mesh := re.search(r"replica_groups=mesh\[(.*?)\].*? \{('.*?)\}", attributes):
        mesh = dict(re.findall(r"'(\w+)'=(\d+)", on_mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", on_mesh[2])
        return math.prod(int(part or mesh[axis]) for axis, part in axes)
    return devices
