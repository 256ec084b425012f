import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from app.encoders.executor import ForwardExecutor


@pytest.mark.parametrize(("callers", "serial", "threads"), [(1, False, 2), (2, False, 1), (2, True, 2)])
def test_passes_get_one_thread_each_only_with_a_caller_for_every_thread(callers, serial, threads):
    executor, all_active = ForwardExecutor(2, serial), threading.Barrier(callers, timeout=60)

    def call(_):
        with executor.active_caller():
            all_active.wait()
            future = executor.submit(torch.get_num_threads)
            all_active.wait()
        return future.result()

    with ThreadPoolExecutor(callers) as pool:
        assert list(pool.map(call, range(callers))) == [threads] * callers
