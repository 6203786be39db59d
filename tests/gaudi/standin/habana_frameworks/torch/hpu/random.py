"""The card's random numbers come from the CPU's generator."""

import torch

from habana_frameworks import note


def manual_seed_all(seed):
    note("seed", seed=seed)


def get_rng_state(device="hpu"):
    return torch.get_rng_state()


def set_rng_state(new_state, device="hpu"):
    torch.set_rng_state(new_state)
