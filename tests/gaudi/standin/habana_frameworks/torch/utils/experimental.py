from enum import Enum

synDeviceType = Enum("synDeviceType", ["synDeviceGaudi", "synDeviceGaudi2", "synDeviceGaudi3"])


def _get_device_type():
    return synDeviceType.synDeviceGaudi2
