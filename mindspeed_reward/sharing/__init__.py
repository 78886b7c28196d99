"""One pipeline for many callers. `connect` decides where it runs, and `Host` decides where a step ends."""

from mindspeed_reward.sharing.connection import Callers, Connection, connect
from mindspeed_reward.sharing.gathering import GroupPart
from mindspeed_reward.sharing.host import Host, submitted

__all__ = ["Callers", "Connection", "GroupPart", "Host", "connect", "submitted"]
