"""The file for `--external_plugins`. ms-swift imports it by its bare name, and `swift` would name ms-swift itself."""

import mindspeed_reward.adapters.swift  # noqa: F401
