"""Times contenders against each other."""

import asyncio
import gc
import statistics
import time


async def interleaved(contenders, rounds):
    """CPU seconds of each contender in each round. A contender is a function, async or not."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            gc.collect(1)
            began = time.process_time()
            if asyncio.iscoroutine(result := work()):
                await result
            times[name].append(time.process_time() - began)
    return times


def spread(values):
    low, middle, high = statistics.quantiles(values, n=4)
    return {"median": middle, "low": low, "high": high}
