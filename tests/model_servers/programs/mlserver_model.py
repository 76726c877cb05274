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
