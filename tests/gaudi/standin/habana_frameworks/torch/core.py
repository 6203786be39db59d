from habana_frameworks import note
from habana_frameworks.card import spec, stream


def mark_step(device_str="", sync=False):
    if spec.lazy:
        stream.mark_step()


def hpu_set_env(model=None):
    note("hpu_set_env")


def hpu_initialize(model=None, mark_only_scales_as_const=False, optimizer=None, args=None):
    note("hpu_initialize", mark_only_scales_as_const=mark_only_scales_as_const)
