"""Forks while another thread solves and compiles. A program of its own, since torch's device threads forbid a fork."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from odefit import solve
from tests.problems import close
from tests.solving.test_repeats import check_a_solve


def in_the_child():
    check_a_solve(0.3)
    check_a_solve(0.4, members=4000)
    close(solve(lambda t, y: -(y**3), [1.0], [0, 4]).ys[-1], [1 / 3])


def keep_busy(stop):
    power = 1
    while not stop.is_set():
        check_a_solve(0.5)
        solve(lambda t, y: -(y**power), [1.0], [0, 1])  # noqa: B023
        power = power % 8 + 1


def main():
    torch.set_num_threads(2)
    check_a_solve(0.2, members=4000)  # leaves worker threads, which a child does not inherit
    children = [multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True) for _ in range(3)]
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy, stop := threading.Event())
        for child in children:
            stop.wait(0.07)
            child.start()
        stop.set()
        busy.result()
    for child in children:
        child.join(60)
        child.kill()
    sys.exit(any(child.exitcode != 0 for child in children))


if __name__ == "__main__":
    main()
