"""Name the cause of a difference. A cause is stated only if it was checked."""

from typing import NamedTuple

from mtop.kernels.base import Array
from mtop.verification.proof.matching import Pairing


class Cause(NamedTuple):
    kind: str
    text: str
    earlier: Pairing | None = None  # if the fault lies there


def listed(channels: Array) -> str:
    shown = ", ".join(map(str, channels[:4].tolist())) + (f" and {len(channels) - 4} more" if len(channels) > 4 else "")
    return f"channel{'s' * (len(channels) > 1)} {shown}"
