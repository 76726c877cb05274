import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Sum(MLModel):
    async def predict(self, payload):
        sums = NumpyCodec.decode_input(payload.inputs[0]).sum(axis=1)
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("sum", sums)])

    async def predict_stream(self, payloads):
        async for payload in payloads:
            yield await self.predict(payload)


class Linear(MLModel):
    """A linear classifier, whose weights are in its settings."""

    async def predict(self, payload):
        weights, offsets = (np.array(self.settings.parameters.extra[name]) for name in ("weights", "offsets"))
        odds = np.exp(NumpyCodec.decode_input(payload.inputs[0]) @ weights.T + offsets)
        scores = NumpyCodec.encode_output("scores", odds / odds.sum(axis=1, keepdims=True))
        return InferenceResponse(model_name=self.name, outputs=[scores])
