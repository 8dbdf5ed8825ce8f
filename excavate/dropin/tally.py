"""What ran on our kernels, for the summary at exit."""

from collections import Counter, defaultdict

SCIKIT_LEARN = "scikit-learn"
_WORDING = {"cpu": "sped up on the CPU", "cuda": "sped up on the GPU", SCIKIT_LEARN: "left to scikit-learn"}


class Tally:
    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()  # by function, and what served it: cpu, cuda or scikit-learn
        self._seconds: dict[tuple[str, str], float] = defaultdict(float)

    def add(self, function: str, served_by: str, seconds: float) -> None:
        self.calls[function, served_by] += 1
        self._seconds[function, served_by] += seconds

    def __str__(self) -> str:
        if not self.calls:
            return "excavate accel sped up nothing: this process made no KMeans, silhouette or TCAV call."
        lines = ["excavate accel:"]
        for (function, served_by), calls in sorted(self.calls.items()):
            count, seconds = f"{calls:,} call{'s' * (calls != 1):1}", self._seconds[function, served_by]
            lines.append(f"  {function:<18} {count:>12} {seconds:8.2f} s  {_WORDING[served_by]}")
        return "\n".join(lines)
