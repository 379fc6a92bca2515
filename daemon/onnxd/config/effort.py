"""How much time each effort spends, in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    search: float  # Searching on one provider. No new candidate starts after this time.
    samples: float  # Comparing an exact model on the real samples.
    sensitivity: float  # Finding the layers that are sensitive to int8.
    screen: float  # Timing one candidate. Each timing ends early once it is precise.
    retime: float  # Timing again the candidates that are too close to tell apart.
    prove: float  # Timing the winner afresh.


EFFORTS = {
    "quick": Effort(0, samples=1, sensitivity=0, screen=0, retime=0, prove=0.2),
    "standard": Effort(170, samples=6, sensitivity=20, screen=1.2, retime=8, prove=12),
    "thorough": Effort(900, samples=60, sensitivity=90, screen=6, retime=25, prove=30),
}
