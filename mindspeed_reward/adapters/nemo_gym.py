"""A resources server for NeMo Gym. Its `app.py` calls `RewardServer.run_webserver()`."""

from typing import Any

from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer
from pydantic import ConfigDict

from mindspeed_reward.adapters.connecting import connection_for
from mindspeed_reward.adapters.nemo_gym_rows import answer_for_gym, sample_from_body
from mindspeed_reward.sharing import submitted


class _Request(BaseVerifyRequest):
    """A request to verify, with whatever other fields its data set has."""

    model_config = ConfigDict(extra="allow")  # the data set's columns


class _Response(BaseVerifyResponse):
    """The answer to one, which keeps those fields."""

    model_config = ConfigDict(extra="allow")


class RewardServer(SimpleResourcesServer):
    """Scores with the config that MINDSPEED_REWARD_CONFIG names."""

    def setup_webserver(self) -> Any:
        connection_for()  # a wrong config stops the server from starting
        return super().setup_webserver()

    async def verify(self, body: _Request) -> _Response:
        connection, given = connection_for(), body.model_dump()
        (reward,) = await submitted(lambda: connection.submit([sample_from_body(given, connection.config.columns)]))
        return _Response.model_validate(answer_for_gym(given, reward, connection.config))
