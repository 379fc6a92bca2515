import threading

from onnxd.executors.machine_lock import machine_lock
from sites import wait_for


def test_a_timing_is_not_starved_by_work_that_overlaps(tmp_path):
    lock, waits, order = tmp_path / "turns", {"timing": [], "later": []}, []

    def take(name, alone):
        with machine_lock(lock, alone, waits[name].append):
            order.append(name)

    threads = [
        threading.Thread(target=take, args=arguments)
        for arguments in (("timing", True), ("later", False))
    ]
    with machine_lock(lock, alone=False):
        for thread, waited in zip(threads, waits.values(), strict=True):
            thread.start()
            wait_for(waited.__len__)
    for thread in threads:
        thread.join()
    assert order == ["timing", "later"]
