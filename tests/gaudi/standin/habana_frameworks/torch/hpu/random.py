from habana_frameworks import note


def manual_seed_all(seed):
    note("seed", seed=seed)
