"""Which rank runs which sequences of a step, and which of them share a forward pass.

Under ZeRO-2 the ranks wait for each other after every backward pass, so a step takes the sum of each pass's slowest
micro-batch. The sequences are sorted by length, so that a micro-batch needs little padding, and are cut into passes in
the way that makes that sum least.
"""

from collections.abc import Callable, Sequence

ATTENTION_TOKENS = 45_000  # the length at which attention costs as much as all the rest, for Qwen3.5-4B with VGGT
PASS_TOKENS = 300  # what a pass costs however small it is: its launches, and the exchange of gradients
GROWTH = 1.08  # between the costs that are tried as the ceiling of a pass

Pass = list[list[int]]  # for each rank, the indices of its sequences


def cost(tokens: int) -> float:
    """Of one sequence, in tokens of a short one."""
    return tokens * (1 + tokens / ATTENTION_TOKENS)


def deal(lengths: Sequence[int], world: int, most: Callable[[int], int]) -> list[Pass]:
    """`most` gives the number of sequences that a micro-batch may hold, from the length of its longest."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    tokens = [max(lengths[index], 1) for index in order]

    def room(start: int) -> int:
        """How many sequences from `start` on one micro-batch may take."""
        return min(most(tokens[start]), len(tokens) - start)

    def filled(start: int, ceiling: float) -> tuple[list[range], float]:
        """One pass in which each rank in turn takes all that stays under the ceiling, and its slowest rank's cost."""
        chunks: list[range] = []
        slowest = 0.0
        while len(chunks) < world and start < len(tokens):
            count = min(int(ceiling / cost(tokens[start]) + 1e-9), room(start))
            slowest = max(slowest, count * cost(tokens[start]))
            chunks.append(range(start, start + count))
            start += count
        return chunks, slowest

    # The best way to run the sequences from each start on, worked out from the end.
    best: dict[int, tuple[float, list[list[range]]]] = {len(tokens): (0, [])}
    highest = 0.0  # no micro-batch from `start` on can cost more
    for start in reversed(range(len(tokens))):
        highest = max(highest, room(start) * cost(tokens[start]))
        ceiling = cost(tokens[start])
        options = []
        while True:
            chunks, slowest = filled(start, ceiling)
            time, rest = best[chunks[-1].stop]
            options.append((slowest + PASS_TOKENS + time, [chunks, *rest]))
            if ceiling >= highest:
                break
            ceiling *= GROWTH
        best[start] = min(options, key=lambda option: option[0])

    passes = []
    for chunks in best[0][1]:
        taken = [[order[position] for position in chunk] for chunk in chunks]
        passes.append(taken + [[] for _ in range(world - len(taken))])
    return passes
