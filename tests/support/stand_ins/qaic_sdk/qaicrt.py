"""A stand-in for the device list of Qualcomm's runtime: one card of four devices."""

DEVICE_IDS = [0, 1, 2, 3]


class QStatus:
    QS_SUCCESS = "success"


class Util:
    def getDeviceIds(self):
        return QStatus.QS_SUCCESS, DEVICE_IDS
