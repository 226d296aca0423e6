import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from kernel_curriculum.pool.locks import DeviceLock, MemorySemaphore
from tests.pool.programs import wait_until

TOTAL_BYTES = 10


class Owner:
    """An owner of the device lock that pauses after `refusal_count` requests."""

    def __init__(self, refusal_count):
        self.refusal_count = refusal_count
        self.is_paused = False

    def try_pause(self):
        self.refusal_count -= 1
        self.is_paused = self.refusal_count < 0
        return self.is_paused

    def resume(self):
        self.is_paused = False


class UsageSample(NamedTuple):
    reserved_bytes: int
    running_accesses: list[str]
    paused_count: int


@pytest.fixture(scope="module")
def usage_samples():
    """The usage that each of 300 concurrent jobs observed while it had memory and the device lock."""
    semaphore, device_lock, state_lock = MemorySemaphore(TOTAL_BYTES), DeviceLock(), threading.Lock()
    usage_by_owner, samples = {}, []

    def run_job(seed):
        rng = random.Random(seed)
        byte_count, access = rng.choice([1, 1, 2, 3, 9]), rng.choice(["shared", "shared", "exclusive"])
        owner = Owner(rng.randrange(2))
        with semaphore.reserve_bytes(byte_count):
            device_lock.set_access(owner, access)
            with state_lock:
                usage_by_owner[owner] = byte_count, access
                accesses = [usage[1] for other, usage in usage_by_owner.items() if not other.is_paused]
                reserved_bytes = sum(usage[0] for usage in usage_by_owner.values())
                samples.append(UsageSample(reserved_bytes, accesses, len(usage_by_owner) - len(accesses)))
            time.sleep(0.003)
            with state_lock:
                del usage_by_owner[owner]
            device_lock.set_access(owner, "none")
        assert not owner.is_paused

    with ThreadPoolExecutor(12) as executor:
        list(executor.map(run_job, range(300)))
    return samples


def test_memory_semaphore_never_exceeds_total_bytes(usage_samples):
    assert max(sample.reserved_bytes for sample in usage_samples) <= TOTAL_BYTES


def test_memory_semaphore_grants_later_request_only_when_it_cannot_delay_earlier_one():
    semaphore, granted_names = MemorySemaphore(TOTAL_BYTES), []
    releases = {name: threading.Event() for name in ("first", "large", "small", "excess")}

    def hold_bytes(name, byte_count):
        with semaphore.reserve_bytes(byte_count):
            granted_names.append(name)
            releases[name].wait(30)

    with ThreadPoolExecutor(len(releases)) as executor:
        for count, (name, byte_count) in enumerate(zip(releases, (4, 8, 2, 1), strict=True), start=1):
            executor.submit(hold_bytes, name, byte_count)
            wait_until(lambda count=count: len(semaphore._reservations) == count)
        wait_until(lambda: granted_names == ["first", "small"])
        releases["first"].set()
        wait_until(lambda: granted_names == ["first", "small", "large"])
        for release in releases.values():
            release.set()
    assert granted_names[-1] == "excess"


def test_device_lock_runs_one_owner_in_exclusive_mode(usage_samples):
    exclusive_samples = [sample for sample in usage_samples if "exclusive" in sample.running_accesses]
    assert {tuple(sample.running_accesses) for sample in exclusive_samples} == {("exclusive",)}
    assert any(sample.paused_count for sample in exclusive_samples)


def test_device_lock_runs_several_owners_in_shared_mode(usage_samples):
    assert max(sample.running_accesses.count("shared") for sample in usage_samples) > 1
