import threading

import anyio

from harmony_sse.background import in_thread


def test_work_stays_on_a_bounded_set_of_threads_though_anyios_come_and_go():
    """Each event loop has threads of its own in anyio."""
    threads = {anyio.run(in_thread, threading.current_thread) for _ in range(50)}
    assert len(threads) <= 32
    assert threading.current_thread() not in threads
