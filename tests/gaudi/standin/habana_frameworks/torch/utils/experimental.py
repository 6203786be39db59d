from enum import Enum

synDeviceType = Enum("synDeviceType", ["synDeviceGaudi", "synDeviceGaudi2", "synDeviceGaudi3"])


def _get_device_type():
    return synDeviceType.synDeviceGaudi2


def _set_is_dynamic_quantization(is_dynamic):
    assert not is_dynamic, "The stand-in has only static scales."


def _set_scale_attributes(is_hw_aligned, scale_hash_id):
    """It lets layers whose scales differ share a recipe. Here a scale that is a tensor is never part of one."""


def _is_fp16_supported():
    return True
