import multiprocessing
import os

from rollbook.utils import file_locks


def test_a_forked_pool_neither_keeps_nor_releases_its_parents_lock(tmp_path):
    lock = file_locks.try_lock(tmp_path / "turn", file_locks.EXCLUSIVE)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(os.getpid) != os.getpid()
        assert file_locks.is_held_exclusively(tmp_path / "turn")
        lock.close()
        assert not file_locks.is_held_exclusively(tmp_path / "turn")
